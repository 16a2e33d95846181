"""One problem solved on two meshes, and the maps between the two spaces."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from skfem.assembly import Dofs

from ...fem.field import build_broken_space, get_member_bases
from ...fem.space import Space
from ...fem.system import System
from ...fem.tabulation import FieldTable, tabulate_fields
from ...fem.types import Basis
from ...linalg.precision import EPS, TINY
from ...linalg.solvers import LinearSolver, as_inverse_operator, create_solver
from ...meshes.geometry import get_geometry_in_parents
from ...meshes.refine import Refinement
from ...meshes.shapes import Shapes

_ROUNDING_ULPS = 8  # the rounding error of a stored solution, in units of the last place
_ROUNDING_BIAS = 0.25  # the mean of a rounding error over its std, as measured in assembly
_ZERO_ATOL, _ZERO_RTOL = 1e-14, 1e-13  # smaller entries of a transfer matrix are rounded zeros
_NODE_ATOL = 1e-9  # in reference coordinates; closer points are the same node
_WEIGHT_ATOL = 0.01  # a smaller interpolation weight does not tie two DOFs together
_DOF_NODE_WEIGHT = 1e3  # the weight, in a fit, of a node where the element has a DOF


class _SharedProperty[Owner: (MeshLevel, LevelPair), T]:
    """A cached property that does not depend on the solution, so that copies can share it."""

    def __init__(self, compute: Callable[[Owner], T]) -> None:
        self._compute: Callable[[Owner], T] = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Owner, owner: type) -> T:
        if (name := self._compute.__name__) not in instance.cache:
            instance.cache[name] = self._compute(instance)
        return cast(T, instance.cache[name])


@dataclass(frozen=True, eq=False)
class MeshLevel:
    """A solution `u`, a sample of its rounding error, and the linear `system` if it has one."""

    basis: Basis
    shapes: Shapes
    u: np.ndarray
    rounding: np.ndarray
    dirichlet_mask: np.ndarray
    system: System | None = None
    cache: dict[str, object] = field(default_factory=dict, repr=False)

    @classmethod
    def from_system(
        cls,
        basis: Basis,
        shapes: Shapes,
        system: System,
        solver: LinearSolver,
        u: np.ndarray | None = None,
    ) -> MeshLevel:
        """Solve, unless the solution `u` is given."""
        u = system.compute_solution(solver) if u is None else u
        rng, rounding = np.random.default_rng(0), _ROUNDING_ULPS * EPS * abs(u).astype(u.dtype)
        residual = abs(system.A) @ abs(system.constraints.reduce_vector(u)) + abs(system.b)
        load = EPS * residual * rng.normal(_ROUNDING_BIAS, 1, len(residual))
        rounding += system.constraints.expand_vector(solver.solve(load))
        return cls(basis, shapes, u, rounding, system.dirichlet_mask, system)

    def get_system(self) -> System:
        assert self.system is not None
        return self.system

    @property
    def mesh(self) -> Any:
        return get_member_bases(self.basis)[0].mesh

    @_SharedProperty
    def tables(self) -> list[FieldTable]:
        return tabulate_fields(self.basis, self.shapes)

    @_SharedProperty
    def space(self) -> Space:
        return build_broken_space(self.mesh, self.shapes)

    @_SharedProperty
    def dof_valences(self) -> np.ndarray:
        """How many cells have each DOF, (N,)."""
        dofs = np.hstack([table.dofs for table in self.tables])
        return np.maximum(np.bincount(dofs.ravel(), minlength=len(self.u)), 1)

    def orthonormalize_values(self, values: np.ndarray) -> np.ndarray:
        """Turn `values` (cells, nodes, ...) into coefficients whose squares sum to their mean."""
        X, W = self.space.quadrature
        shapes = self.shapes.evaluate_values(X)
        root = np.linalg.cholesky(shapes * (W / W.sum()) @ shapes.T)
        return (root.T @ values.reshape(*values.shape[:2], -1)).reshape(values.shape)

    def compute_mean_squares(self, values: np.ndarray) -> np.ndarray:
        """The mean of |values|² on each reference cell: (cells, nodes, ...) to (cells, ...)."""
        return (abs(self.orthonormalize_values(values)) ** 2).sum(axis=1)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """The same for the values themselves."""
        X, W = self.space.quadrature
        return np.tensordot(self.shapes.evaluate_values(X) @ W / W.sum(), values, (0, 1))


@dataclass(frozen=True, eq=False)
class LevelPair:
    """A level, and another on a `refinement` of its mesh. The spaces need not be nested."""

    coarse: MeshLevel
    fine: MeshLevel
    refinement: Refinement
    cache: dict[str, object] = field(default_factory=dict, repr=False)

    @_SharedProperty
    def coarse_tables(self) -> list[FieldTable]:
        """The coarse shape functions, tabulated on the fine cells."""
        shapes, parents, out = self.fine.shapes, self.refinement.parents, []
        nodes, patterns = self._child_patterns
        maps = (
            shapes.evaluate_values(nodes.reshape(len(nodes), -1))
            .reshape(-1, *nodes.shape[1:])
            .T[patterns]
        )
        maps[abs(maps) < _ZERO_ATOL] = 0
        for t in self.coarse.tables:
            values = maps @ t.values.reshape(*t.values.shape[:2], -1)[parents]
            values = values.reshape(-1, *t.values.shape[1:])
            out.append(FieldTable(t.shape, values, t.dofs[parents], t.indices, t.element))
        return out

    @_SharedProperty
    def prolongation(self) -> sp.csr_matrix:
        """Π, (N⁺, N): exact where the spaces are nested."""
        count, blocks = self.fine.mesh.nelements, []
        for source, target in zip(self.coarse_tables, self.fine.tables, strict=True):
            weights = 1 + _DOF_NODE_WEIGHT * _has_dof(target, self.fine.shapes.nodes)[None]
            blocks.append(_fit_functions(source, target, weights, np.arange(count)))
        return _average_fits(blocks, self.fine, self.coarse)

    @_SharedProperty
    def restriction(self) -> sp.csr_matrix:
        """I_h, (N, N⁺): the coarse DOFs of a fine function."""
        (nodes, patterns), parents = self._child_patterns, self.refinement.parents
        blocks = []
        for source, target in zip(self.fine.tables, self.coarse_tables, strict=True):
            weights = (
                self._volume_fractions[:, None]
                + _DOF_NODE_WEIGHT * _has_dof(target, nodes).T[patterns]
            )
            blocks.append(_fit_functions(source, target, weights, parents))
        fitted = _average_fits(blocks, self.coarse, self.fine)
        # Vertices keep their numbers, and with them their DOFs, be they values or derivatives.
        rows, columns = [], []
        for coarse, fine in zip(self.coarse.tables, self.fine.tables, strict=True):
            count = coarse.element.nodal_dofs * self.coarse.mesh.nvertices
            rows.append(coarse.indices[:count])
            columns.append(fine.indices[:count])
        where = np.hstack(rows), np.hstack(columns)
        same = sp.csr_matrix((np.ones(len(where[0])), where), fitted.shape)
        return sp.diags(1.0 - same.getnnz(axis=1)) @ fitted + same

    @_SharedProperty
    def l2_projection(self) -> LinearOperator:
        """Q, (N, N⁺): the L2 projection."""
        coarse, fine = self.coarse, self.fine
        # The products take the Jacobian as constant in a cell. Unless it is, Q Π is the identity
        # only if the mass matrix comes from the same cells as the moments.
        is_affine = coarse.space.geometry.affine
        level, tables = (coarse, coarse.tables) if is_affine else (fine, self.coarse_tables)
        mass = _assemble_products(level, tables, tables, (len(coarse.u),) * 2)
        # Values and derivatives differ in their units, and a DOF may belong to no cell.
        unused = mass.diagonal() == 0
        scale = sp.diags(1 / np.sqrt(mass.diagonal() + unused))
        solver = create_solver(
            sp.csr_matrix(scale @ mass @ scale + sp.diags(1.0 * unused)), fine.mesh.dim()
        )
        inverse = as_inverse_operator(solver, mass.shape[0])
        moments = scale @ _assemble_products(
            fine, self.coarse_tables, fine.tables, (len(coarse.u), len(fine.u))
        )
        return aslinearoperator(scale) @ inverse @ aslinearoperator(moments)

    @cached_property
    def coarse_error(self) -> np.ndarray:
        """Q u⁺ - u_h, (N,)."""
        return self.l2_projection @ self.fine.u - self.coarse.u

    @cached_property
    def surplus_squares(self) -> list[np.ndarray]:
        """Each field's mean square of u⁺ - Q u⁺ on the coarse cells, (cells, components)."""
        residuals = self.compute_differences(self.coarse.u + self.coarse_error)
        return [
            self.average_on_parents(self.fine.compute_mean_squares(residual))
            for residual in residuals
        ]

    def compute_differences(self, dofs: np.ndarray) -> list[np.ndarray]:
        """u⁺ less the coarse function with these `dofs`: each field, (cells, nodes, components)."""
        pairs = zip(self.fine.tables, self.coarse_tables, strict=True)
        return [
            fine.evaluate_field(self.fine.u) - carried.evaluate_field(dofs)
            for fine, carried in pairs
        ]

    def has_same_constraints(self) -> bool:
        """False if the user's function took DOF or facet indices from the first basis."""
        coarse, fine, t = (
            self.coarse.dirichlet_mask,
            self.fine.dirichlet_mask,
            self.coarse.mesh.t,
        )

        def find_neighbours(cells: np.ndarray) -> np.ndarray:
            return np.asarray(np.isin(t, t[:, cells]).any(axis=0))

        for a, b in zip(self.coarse.tables, self.fine.tables, strict=True):
            before, after = (
                coarse[a.dofs].any(axis=1),
                self.average_on_parents(fine[b.dofs].any(axis=1)) > 0,
            )
            if (before & ~find_neighbours(after)).any() or (after & ~find_neighbours(before)).any():
                return False
        # A free facet can join two constrained vertices, but most such facets are constrained.
        sizes, outside, mesh = np.ones(len(coarse)), np.zeros(len(fine), bool), self.fine.mesh
        for a, b in zip(self.coarse.tables, self.fine.tables, strict=True):
            sizes[a.dofs] = abs(a.values).max(axis=(1, 2))
            dofs = Dofs(mesh, b.element).get_facet_dofs(mesh.boundary_facets())
            outside[b.indices[dofs.all()]] = True
        weights = abs(self.prolongation[outside]) @ sp.diags(1 / sizes)
        weights = sp.diags(1 / np.maximum(weights @ np.ones(len(coarse)), TINY)) @ weights
        between = (weights @ coarse > 1 - _WEIGHT_ATOL) & (
            (weights > _WEIGHT_ATOL).getnnz(axis=1) > 1
        )
        return 2 * fine[outside][between].sum() >= between.sum()

    def average_on_parents(self, values: np.ndarray) -> np.ndarray:
        """Averages on the coarse cells of `values` (fine cells, ...)."""
        where = self.refinement.parents, np.arange(len(values))
        return sp.csr_matrix((self._volume_fractions, where)) @ values

    @_SharedProperty
    def _volume_fractions(self) -> np.ndarray:
        """Each fine cell's share of its parent."""
        parents, volumes = self.refinement.parents, self.fine.space.volumes
        return volumes / np.bincount(parents, volumes)[parents]

    @_SharedProperty
    def _child_patterns(self) -> tuple[np.ndarray, np.ndarray]:
        """The few ways to lie in a parent, as nodes (dim, n, patterns); and each cell's index."""
        corners = self.refinement.corners.reshape(-1, self.fine.mesh.nelements)
        keys = np.random.default_rng(0).random(len(corners)) @ corners
        _, examples, patterns = np.unique(keys, return_index=True, return_inverse=True)
        return get_geometry_in_parents(self.refinement)[examples].map_points(
            self.fine.shapes.nodes
        ), patterns


def _has_dof(table: FieldTable, X: np.ndarray) -> np.ndarray:
    """Whether the element has a DOF at the reference points `X` (dim, ...)."""
    dof_locations = getattr(table.element, "doflocs", np.zeros((0, len(X))))
    distances = abs(np.moveaxis(X, 0, -1)[..., None, :] - dof_locations).max(axis=-1)
    return np.asarray((distances < _NODE_ATOL).any(axis=-1))


def _assemble_products(
    level: MeshLevel, rows: list[FieldTable], columns: list[FieldTable], shape: tuple[int, int]
) -> sp.csr_matrix:
    """The L2 products between two sets of functions on the cells of a level, field by field."""
    out = sp.csr_matrix(shape)
    for a, b in zip(rows, columns, strict=True):
        A, B = (
            level.orthonormalize_values(t.values).reshape(len(t.dofs), -1, t.dofs.shape[1])
            for t in (a, b)
        )
        local = A.swapaxes(1, 2) @ B * level.space.volumes[:, None, None]
        cell, i, j = np.nonzero(local)
        out += sp.csr_matrix((local[cell, i, j], (a.dofs[cell, i], b.dofs[cell, j])), shape)
    return out


def _fit_functions(
    source: FieldTable, target: FieldTable, weights: np.ndarray, groups: np.ndarray
) -> sp.coo_matrix:
    """Fit the `source` functions by the `target` ones, in least squares on each group of cells."""
    count, _, component_count, n = target.values.shape
    B, T = source.values.reshape(count, -1, n), target.values.reshape(count, -1, n)
    weighted = (np.repeat(weights, component_count, axis=1)[..., None] * T).swapaxes(1, 2)
    summation = sp.csr_matrix((np.ones(count), (groups, np.arange(count))))
    gram = (summation @ (weighted @ T).reshape(count, -1)).reshape(-1, n, n)
    # Values and derivatives differ in their units.
    units = np.sqrt(np.einsum("cii->ci", gram))[..., None]
    inverse = np.linalg.inv(gram / units / units.swapaxes(1, 2)) / units.swapaxes(1, 2)
    fit = inverse[groups] @ (weighted @ B)
    fit[abs(fit) < _ZERO_RTOL * abs(fit).max(axis=1, keepdims=True)] = 0
    cell, i, j = np.nonzero(fit)
    values = (fit / units[groups])[cell, i, j]
    return sp.coo_matrix((values, (target.dofs[cell, i], source.dofs[cell, j])))


def _average_fits(
    blocks: list[sp.coo_matrix], target: MeshLevel, source: MeshLevel
) -> sp.csr_matrix:
    """Join the fields' fits, and average over the cells that share a DOF."""
    values, rows, columns = (
        np.hstack(a) for a in zip(*((b.data, b.row, b.col) for b in blocks), strict=True)
    )
    return sp.csr_matrix(
        (values / target.dof_valences[rows], (rows, columns)), (len(target.u), len(source.u))
    )
