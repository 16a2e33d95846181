"""The user's eigenproblem, its shift, and the eigenpairs next to the requested ones."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ...errors import EstimationError
from ...fem.constraints import ConstraintMap
from ...fem.field import get_member_bases
from ...fem.system import System, as_matrix, check_finite
from ...fem.types import Basis, Index, MatrixLike, SystemFunction
from ...linalg.davidson import IndefinitePencilError, RitzPairs, ShiftedPencil, Tolerances
from ...linalg.precision import EPS
from ...linalg.solvers import LinearSolver, create_solver

_SYMMETRY_RTOL = 1e-9  # of a row; a larger asymmetry is not a rounding error
_ZERO_RTOL = 1e-14  # of its row or column; a smaller entry of M is a rounded zero
_IMAGINARY_RTOL = 1e-7  # of a vector; a smaller imaginary part is a rounding error
_SPAN_RTOL = 1e-6  # singular values of the normalised modes below this are zeros
# Neighbours that are followed on each side: a cluster in 3D can have six members.
_LOWER_NEIGHBOURS, _UPPER_NEIGHBOURS = 2, 5
_NEIGHBOUR_TOLERANCES = Tolerances(rtol=0, atol=1e-6, extra=0.1)
# The shift lies below the lowest eigenvalue by a fraction of their range, or else of its size, or
# else by a multiple of its rounding error, so that K - σM is far from singular.
_RANGE_FRACTION, _SIZE_FRACTION, _ROUNDING_MULTIPLE = 0.25, 0.02, 1e5
_MAX_SHIFT_RATIO = 3  # a shift that is off its distance by more than this factor is replaced

NOT_SYMMETRIC = (
    "Error bars for an eigenproblem need real symmetric matrices, of which one is positive "
    "semidefinite. For another one, return a normalised mode from simulate(basis), and use "
    "gpfem.run_simulation(simulate, basis=basis)."
)


class ShiftedSolver(NamedTuple):
    """The `solver` of K - `shift` M."""

    shift: float
    solver: LinearSolver


class Pencil(NamedTuple):
    """K and M between the unknowns, and the map from those to all DOFs."""

    K: sp.csr_matrix
    M: sp.csr_matrix
    constraints: ConstraintMap

    @classmethod
    def from_arguments(
        cls, K: MatrixLike, M: MatrixLike, x: np.ndarray | None = None, I: Index = None
    ) -> Pencil:
        """Copy the arguments of `skfem.solve`, from `condense`, `enforce`, `penalize` or none."""
        M = as_matrix(M)
        check_finite(M=M.data)
        system = System.from_arguments(K, np.zeros(M.shape[0]), x, I)
        if system.x.any():
            raise EstimationError(
                "An eigenproblem has no Dirichlet data. Leave x= out of condense."
            )
        if M.shape != system.A.shape:
            M = system.constraints.reduce_matrix(M, system.constraints)
        M = _drop_rounded_zeros(_convert_to_symmetric(M))
        return cls(_convert_to_symmetric(system.A), M, system.constraints)

    @classmethod
    def from_packed_system(cls, system: System) -> Pencil:
        """The inverse of `build_packed_system`."""
        return cls(as_matrix(system.A.real), as_matrix(system.A.imag), system.constraints)

    @property
    def is_lumped(self) -> bool:
        """Whether M is diagonal."""
        return self.M.count_nonzero() == np.count_nonzero(self.M.diagonal())

    def build_shifted_system(self, shift: complex) -> System:
        """(K - shift M) u = 0."""
        A, size = as_matrix(self.K - shift * self.M), self.constraints.dof_count
        return System(A, np.zeros(A.shape[0]), np.zeros(size), self.constraints)

    def build_packed_system(self) -> System:
        """(K + iM) u = 0."""
        return self.build_shifted_system(-1j)


@dataclass(frozen=True, eq=False)
class PackedFunction:
    """The user's `function` as that of (K + iM) u = 0, so that the linear checks see both."""

    function: SystemFunction

    def __call__(self, basis: Basis) -> tuple:
        system = Pencil.from_arguments(*self.function(basis)).build_packed_system()
        return system.A, system.b, system.x, system.constraints.free_dofs


@dataclass(frozen=True, eq=False)
class Eigenproblem:
    """A solved eigenproblem.

    Attributes
    ----------
    values, modes
        The user's k eigenvalues, and eigenvectors on all DOFs, (N, k).
    masses
        |xᴴ M x| for each of those.
    shift, system, solver
        σ, and the system and the solver of K - σM.
    block
        Real eigenpairs between the unknowns: the user's, and their neighbours.
    uses_mass
        As in `ShiftedPencil`.
    is_cluster
        Whether the `modes` are an orthonormal basis of a cluster, of which only the span matters.
    """

    basis: Basis
    pencil: Pencil
    values: np.ndarray
    modes: np.ndarray
    masses: np.ndarray
    shift: float
    system: System
    solver: LinearSolver
    block: RitzPairs
    uses_mass: bool
    is_cluster: bool = False

    @classmethod
    def from_solution(
        cls,
        basis: Basis,
        pencil: Pencil,
        values: np.ndarray,
        modes: np.ndarray,
        known: ShiftedSolver | None,
    ) -> Eigenproblem:
        """Factorise a shifted matrix unless the `known` one suits, and find the neighbours."""
        values, dim = values.real, get_member_bases(basis)[0].mesh.dim()
        if np.all(abs(modes.imag).max(axis=0) <= _IMAGINARY_RTOL * abs(modes).max(axis=0)):
            modes = np.ascontiguousarray(modes.real)
        X = pencil.constraints.reduce_vector(modes)
        masses = abs(np.sum(X.conj() * (pencil.M @ X), axis=0))
        rounding = EPS * np.sum(abs(X) * (abs(pencil.K) @ abs(X)), axis=0) / masses
        low = values.min()
        distance = max(
            _RANGE_FRACTION * np.ptp(values),
            _SIZE_FRACTION * abs(low),
            _ROUNDING_MULTIPLE * rounding.max(),
        )
        if known and not 1 / _MAX_SHIFT_RATIO < (low - known.shift) / distance < _MAX_SHIFT_RATIO:
            known = None
        shift = known.shift if known else _select_shift(low, distance)
        system = pencil.build_shifted_system(shift)
        solver = known.solver if known else create_solver(system.A, dim)
        # In buckling, K is definite and M need not be.
        for uses_mass in [True, False][bool(pencil.M.diagonal().min() < 0) :]:
            with suppress(IndefinitePencilError):
                shifted = ShiftedPencil(system.A, pencil.M, shift, uses_mass)
                block = _find_neighbours(shifted, solver, X)
                break
        else:
            raise EstimationError(NOT_SYMMETRIC)
        if (wider := _RANGE_FRACTION * (block.values[-1] - low)) > _MAX_SHIFT_RATIO * distance:
            system = pencil.build_shifted_system(shift := _select_shift(low, wider))
            solver = create_solver(system.A, dim)
        return cls(basis, pencil, values, modes, masses, shift, system, solver, block, uses_mass)

    @property
    def dim(self) -> int:
        return get_member_bases(self.basis)[0].mesh.dim()

    def select_cluster(self, indices: np.ndarray) -> Eigenproblem:
        """The problem whose modes are the pairs of the `block` with these `indices`."""
        values, masses = self.block.values[indices], abs(self.block.masses[indices])
        modes = self.pencil.constraints.expand_vector(self.block.vectors[:, indices])
        return replace(self, values=values, modes=modes, masses=masses, is_cluster=True)

    def compute_coordinates(self, u: np.ndarray) -> np.ndarray:
        """The inner products of `u`, (N,), with the `modes`."""
        reduce, pencil = self.pencil.constraints.reduce_vector, self.pencil
        return reduce(self.modes).T @ ((pencil.M if self.uses_mass else pencil.K) @ reduce(u))

    def build_source_system(self, coefficients: np.ndarray) -> tuple[System, np.ndarray]:
        """The linear system whose solution is ``modes @ coefficients``, and that solution."""
        u, system = self.modes @ coefficients, self.system
        b = system.A @ system.constraints.reduce_vector(u)
        return System(system.A, b, np.zeros_like(u), system.constraints), u


def _convert_to_symmetric(A: sp.csr_matrix) -> sp.csr_matrix:
    probe = np.random.default_rng(0).uniform(1, 2, A.shape[0])
    asymmetry = abs(A @ probe - A.T @ probe) + abs(A.imag) @ probe
    if np.any(asymmetry > _SYMMETRY_RTOL * (abs(A) @ probe + abs(A.T) @ probe)):
        raise EstimationError(NOT_SYMMETRIC)
    return as_matrix(A.real) if np.iscomplexobj(A) else A


def _drop_rounded_zeros(M: sp.csr_matrix) -> sp.csr_matrix:
    """A mass on facets has such entries at the other DOFs of their cells, which have no mass."""
    sums, rows = abs(M) @ np.ones(M.shape[0]), np.repeat(np.arange(M.shape[0]), np.diff(M.indptr))
    M.data[abs(M.data) < _ZERO_RTOL * np.maximum(sums[rows], sums[M.indices])] = 0
    M.eliminate_zeros()
    return M


def _select_shift(low: float, distance: float) -> float:
    """About `distance` below `low`, and away from zero, where K is often singular."""
    return low - distance if abs(low - distance) > distance / 3 else -distance / 2


def _find_neighbours(pencil: ShiftedPencil, solver: LinearSolver, X: np.ndarray) -> RitzPairs:
    span = X / np.linalg.norm(X, axis=0)
    if np.iscomplexobj(X):  # scipy's eigs may return a double eigenvalue as a conjugate pair
        span, sizes, _ = np.linalg.svd(np.hstack([span.real, span.imag]), full_matrices=False)
        span = span[:, sizes > _SPAN_RTOL]
    count = min(_LOWER_NEIGHBOURS + _UPPER_NEIGHBOURS, len(X) - span.shape[1])
    noise = np.random.default_rng(0).normal(size=(len(X), count))
    seeds = solver.solve(pencil.M @ noise) if count else None
    counts = _LOWER_NEIGHBOURS, _UPPER_NEIGHBOURS
    return pencil.follow_vectors(span, X, solver.solve, _NEIGHBOUR_TOLERANCES, counts, seeds)
