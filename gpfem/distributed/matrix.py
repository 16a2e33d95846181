"""A `System` whose matrix is in PETSc."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from petsc4py import PETSc
from scipy.sparse.linalg import LinearOperator
from skfem.distributed import global_indices, to_local

from ..fem.constraints import ConstraintMap
from ..fem.space import Space
from ..fem.system import System, check_finite, find_isolated_rows
from .partition import get_layout

_SYMMETRY_RTOL = 1e-12  # of a row's diagonal entry; far above the rounding errors of assembly


class DofLayout:
    """The DOFs of a `space` as the rows of PETSc's objects: each rank has those that it owns.

    Arrays have shape (DOFs, ...).
    """

    def __init__(self, space: Space) -> None:
        self.space, self.nodes, count = space, get_layout(space), space.component_count
        self.communicator, self.size = self.nodes.communicator, space.size * count
        self.is_owned = np.repeat(self.nodes.is_owned, count)
        self.sizes = int(self.is_owned.sum()), self.nodes.total_size * count

    @cached_property
    def numbers(self) -> np.ndarray:
        """The row of each DOF."""
        count = self.space.component_count
        return (
            (count * self.nodes.numbers[:, None] + np.arange(count)).astype(PETSc.IntType).ravel()
        )

    def sum_loads(self, loads: np.ndarray) -> np.ndarray:
        """The owned rows of the sum of all ranks' `loads`."""
        total = self.nodes.sum_shared(loads.reshape(self.space.size, -1).T)
        return total.T.reshape(loads.shape)[self.is_owned]

    def expand_loads(self, rows: np.ndarray) -> np.ndarray:
        """The owned `rows` as loads."""
        out = np.zeros((self.size, *rows.shape[1:]), rows.dtype)
        out[self.is_owned] = rows
        return out

    def expand_values(self, rows: np.ndarray) -> np.ndarray:
        """The owned `rows` as values."""
        out = self.expand_loads(rows)
        self.nodes.copy_from_owners(out.reshape(self.space.size, -1).T)
        return out

    def create_vector(self, rows: np.ndarray | None = None) -> PETSc.Vec:
        """A vector with a copy of these owned `rows`; by default, zeros."""
        array = np.zeros(self.sizes[0]) if rows is None else np.array(rows, float)
        self.communicator.check_errors()
        size = self.space.component_count
        return PETSc.Vec().createWithArray(array, self.sizes, size, self.communicator.mpi)

    def create_columns(self, rows: np.ndarray) -> PETSc.Mat:
        """A dense matrix with a copy of these owned `rows`, (n, k)."""
        self.communicator.check_errors()
        sizes = self.sizes, (None, rows.shape[1])
        columns = PETSc.Mat().createDense(sizes, comm=self.communicator.mpi).setUp()
        columns.getDenseArray()[:] = rows
        columns.assemble()
        return columns

    def create_matrix(self, rows: sp.csr_matrix, columns: DofLayout) -> PETSc.Mat:
        """A sparse matrix from its owned `rows`, whose indices are global numbers."""
        csr = rows.indptr.astype(PETSc.IntType), rows.indices.astype(PETSc.IntType), rows.data
        self.communicator.check_errors()
        sizes = self.sizes, columns.sizes
        return PETSc.Mat().createAIJ(sizes, csr=csr, comm=self.communicator.mpi)


class DistributedMatrix(LinearOperator):
    """The map from the values to the loads of the free DOFs of this rank's part.

    `petsc` has a row for every DOF, so that multigrid finds a node's components together. Those of
    the constrained DOFs are decoupled.
    """

    def __init__(self, petsc: PETSc.Mat, layout: DofLayout, constraints: ConstraintMap) -> None:
        super().__init__(float, (len(constraints.free_dofs),) * 2)
        self.petsc, self.layout, self.constraints = petsc, layout, constraints

    def diagonal(self) -> np.ndarray:
        return self.constraints.reduce_vector(self._diagonal)

    def get_absolute_row_sums(self) -> np.ndarray:
        """As loads."""
        return abs(self) @ np.ones(self.shape[1])

    def __abs__(self) -> DistributedMatrix:
        rows = abs(_get_owned_rows(self.petsc))
        matrix = self.layout.create_matrix(rows, self.layout)
        return DistributedMatrix(matrix, self.layout, self.constraints)

    @cached_property
    def is_symmetric(self) -> bool:
        layout = self.layout
        probe = np.random.default_rng(layout.communicator.rank).uniform(1, 2, self.shape[1])
        difference = abs(self @ probe - self.T @ probe)
        is_different = (difference > _SYMMETRY_RTOL * abs(self.diagonal())).any()
        return not layout.space.partition.reduce_any(is_different)

    @cached_property
    def _diagonal(self) -> np.ndarray:
        self.layout.communicator.check_errors()
        return self.layout.expand_values(self.petsc.getDiagonal().array)

    def _matmat(self, values: np.ndarray) -> np.ndarray:
        return self._multiply_columns(values, transpose=False)

    def _rmatmat(self, values: np.ndarray) -> np.ndarray:
        return self._multiply_columns(values, transpose=True)

    def _multiply_columns(self, values: np.ndarray, transpose: bool) -> np.ndarray:
        layout = self.layout
        rows = self.constraints.expand_vector(values)[layout.is_owned]
        x, y = layout.create_vector(), layout.create_vector()
        for column in rows.T:
            x.array = column
            (self.petsc.multTranspose if transpose else self.petsc.mult)(x, y)
            column[:] = y.array_r
        x.destroy()
        y.destroy()
        return self.constraints.reduce_vector(layout.expand_loads(rows))


def sum_systems(
    space: Space, groups: list[np.ndarray], terms: Iterable[tuple[np.ndarray, System]]
) -> System:
    """The sum of all ranks' `terms`: for each of the `groups` of cells, its DOFs and its system.

    A DOF is constrained if any term constrains it.
    """
    layout = DofLayout(space)
    b, x = np.zeros(layout.size), np.full(layout.size, -np.inf)
    matrix = _preallocate_matrix(layout, groups)

    def add_entries(dofs: np.ndarray, A: sp.csr_matrix) -> None:
        indptr, numbers = A.indptr.astype(PETSc.IntType), layout.numbers[dofs]
        matrix.setValuesIJV(indptr, numbers[A.indices], A.data, addv=True, rowmap=numbers)

    for dofs, system in terms:
        free_dofs = dofs[system.constraints.free_dofs]
        add_entries(free_dofs, system.A)
        b[free_dofs] += system.b
        x[dofs[system.dirichlet_mask]] = system.x[system.dirichlet_mask]
    add_entries(layout.is_owned, 0 * sp.eye(layout.sizes[0], format="csr"))  # for constrained rows
    x = layout.nodes.max_shared(x.reshape(space.size, -1).T).T.ravel()
    matrix.assemble()
    mask = np.isfinite(x)
    return _build_system(matrix, layout, layout.sum_loads(b), mask, np.where(mask, x, 0))


def convert_system(space: Space, A: PETSc.Mat, b: PETSc.Vec) -> System:
    """A copy of the system that scikit-fem has assembled on `space`, with its rows renumbered.

    scikit-fem numbers rows as on the serial mesh, so a rank's rows are not those of its cells.
    """
    layout = DofLayout(space)
    indices = global_indices(A)[layout.is_owned]
    layout.communicator.check_errors()
    index_set = PETSc.IS().createGeneral(indices, comm=A.comm)
    matrix, loads = A.createSubMatrix(index_set, index_set), to_local(A, b)[layout.is_owned]
    diagonal, rows = matrix.getDiagonal().array, _get_owned_rows(matrix)
    check_finite(A=rows.data, b=loads)
    # condense and enforce zero the columns too, which may isolate the row of a free DOF.
    mask = find_isolated_rows(rows, diagonal)
    if space.partition.reduce_any((mask & (diagonal == 1)).any()):
        mask &= diagonal == 1
    x = np.divide(loads, diagonal, out=np.zeros(len(mask)), where=mask)
    return _build_system(matrix, layout, loads, *map(layout.expand_values, (mask, x)))


def _get_owned_rows(matrix: PETSc.Mat) -> sp.csr_matrix:
    shape = matrix.getLocalSize()[0], matrix.getSize()[1]
    return sp.csr_matrix(matrix.getValuesCSR()[::-1], shape)


def _preallocate_matrix(layout: DofLayout, groups: list[np.ndarray]) -> PETSc.Mat:
    """With an upper bound on each row's entries in its owner's columns, and in other ranks'."""
    space, count = layout.space, layout.space.component_count
    counts = np.zeros((2, space.size), np.int32)
    for cells in groups:
        nodes, local = np.unique(space.cells[:, cells].T, return_inverse=True)
        starts = np.arange(0, local.size + 1, local.shape[1])
        incidence = sp.csr_matrix((np.ones(local.size, bool), local.ravel(), starts))
        pattern, is_owned = incidence.T.tocsr() @ incidence, layout.nodes.is_owned[nodes]
        sizes = np.diff(pattern.indptr)
        counts[0, nodes] += sizes
        counts[1, nodes] += np.where(is_owned, pattern @ (~is_owned).astype(np.int32), sizes)
    counts = count * np.repeat(layout.nodes.select_owned(layout.nodes.sum_shared(counts)), count, 1)
    owned_size, size = layout.sizes
    bounds = np.minimum(counts, [[owned_size], [size - owned_size]]).astype(PETSc.IntType)
    sizes, comm = (layout.sizes,) * 2, layout.communicator.mpi
    matrix = PETSc.Mat().createAIJ(sizes, nnz=tuple(bounds), comm=comm)
    matrix.setOption(PETSc.Mat.Option.NEW_NONZERO_ALLOCATION_ERR, False)
    return matrix


def _build_system(
    matrix: PETSc.Mat, layout: DofLayout, loads: np.ndarray, mask: np.ndarray, x: np.ndarray
) -> System:
    """Decouple the DOFs in the `mask`, whose values are `x`. `loads` are the owned rows."""
    b, values = layout.create_vector(loads), layout.create_vector(x[layout.is_owned])
    # The mean of the other rows' entries keeps the sign and the scale of the spectrum.
    diagonal = matrix.getDiagonal().array[~mask[layout.is_owned]]
    total, count = layout.space.partition.reduce_sum(np.array([diagonal.sum(), len(diagonal)]))
    rows = layout.numbers[mask & layout.is_owned]
    matrix.zeroRowsColumns(rows, total / count if total else 1.0, values, b)
    matrix.setBlockSize(layout.space.component_count)
    constraints = ConstraintMap.from_dirichlet_mask(mask)
    A = DistributedMatrix(matrix, layout, constraints)
    return System(A, constraints.reduce_vector(layout.expand_loads(b.array)), x, constraints)
