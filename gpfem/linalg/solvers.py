"""The `LinearSolver` interface, and the sparse solvers behind `create_solver`.

To add a solver, write a `Backend` and list it in `_list_backends`.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import rslab
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg, splu

from ..extras import require_extra
from .chunks import CHUNK_SIZE, split_into_chunks
from .memo import RecentCache, compute_digest
from .precision import EPS
from .threads import get_thread_count

logger = logging.getLogger(__name__)

_MAX_DIRECT_UNKNOWNS_3D = 600_000  # above this, the factors exceed about 4 GB
_MIN_BLOCK = 8  # right-hand sides in one back-substitution; with fewer, each takes longer
_MAX_BACKWARD_ERROR = 1e-12  # relative; a stable factorisation reaches 1e-15
_MAX_CONDITION = 0.25 / EPS  # of the equilibrated matrix; above it, no digit is correct
_MIN_OVERLAP = 1e-5  # times 1/√n: all but surely, a random vector has this much of a null vector
_MAX_2D_ROW_NONZEROS = 13  # on average; denser rows suggest 3D, where METIS orders best
_PIVOT_PERTURBATION = 1e-8  # relative; about √EPS, so two refinement steps remove it
_SYMMETRY_RTOL = 16 * EPS  # the rounding error that assembly leaves
_MAX_ANALYSIS_NONZEROS = 4_000_000  # for a cached analysis, which then takes about 70 MB
_MIN_DIAGONAL_FRACTION = 1e-3  # of a row's absolute sum; rslab does not move such a row
_MULTIGRID_RTOL = 1e-12  # relative residual; as small as a direct solver leaves
_RELAXED_RTOL = 3e-3  # relative residual, in a preconditioner and for random probes
_MULTIGRID_MAX_ITERATIONS = 300  # ten times what diffusion needs
_MULTIGRID_COARSE_UNKNOWNS = 500  # the coarsest level is solved densely

# Maps right-hand sides (n, k) and a transpose flag to solutions (n, k).
type Inverse = Callable[[np.ndarray, bool], np.ndarray]
# Maps a matrix and its space dimension to its inverse; raises RuntimeError if it does not apply.
type Backend = Callable[[sp.csr_matrix, int | None], Inverse]

# The orderings of recent sparsity patterns: enough for the matrices of a coupled loop.
analysis_cache: RecentCache[Any] = RecentCache(3)


class LinearSolver(Protocol):
    """The inverse of one matrix."""

    def solve(self, rhs: np.ndarray, transpose: bool = False) -> np.ndarray:
        """Apply the inverse, or its unconjugated transpose, to `rhs` of shape (n,) or (n, k)."""


def create_solver(A: sp.csr_matrix, dim: int | None = None) -> LinearSolver:
    """Return the first backend that inverts `A` to working precision.

    Parameters
    ----------
    A
        Square, real or complex.
    dim
        The space dimension of the problem, if known. It selects the ordering and the backends.

    Raises
    ------
    numpy.linalg.LinAlgError
        If `A` is singular to working precision.
    ImportError
        If `A` needs algebraic multigrid, and pyamg is not installed.
    """
    if A.shape[0] == 0:
        return _SparseSolver(A, dim, lambda rhs, _: rhs)
    magnitudes = compute_absolute_matrix(A)
    row_sums = magnitudes @ np.ones(A.shape[0])
    if not row_sums.all():
        raise _build_singular_error(f"row {np.argmin(row_sums)} of the matrix is zero")
    # The diagonal, or its Schur complement in a saddle point: it makes the check dimensionless.
    weights = _replace_entries(A, magnitudes.data**2) @ (1 / row_sums)
    for name, backend in _list_backends(A, dim):
        try:
            solver = _SparseSolver(A, dim, inverse := backend(A, dim))
            is_iterative = isinstance(inverse, _Multigrid)  # each solve checks its own residual
            if is_iterative or _check_backward_error(solver, magnitudes, weights):
                logger.info("Solver for %d unknowns: %s", A.shape[0], name)
                return solver
            logger.debug("%s fails the backward error check", name)
        except RuntimeError as error:  # a zero pivot, or no convergence
            logger.debug("%s fails: %s", name, error)
    raise _build_singular_error("the matrix has a null vector")


def relax_solver(solver: LinearSolver) -> LinearSolver:
    """A cheaper `solver` with a relative error of about 1%, if it iterates; otherwise itself."""
    if not isinstance(solver, _SparseSolver) or not isinstance(solver.inverse, _Multigrid):
        return solver
    return _SparseSolver(solver.A, solver.dim, replace(solver.inverse, rtol=_RELAXED_RTOL))


def as_inverse_operator(solver: LinearSolver, size: int) -> LinearOperator:
    """The `solver` of a real symmetric matrix with `size` rows, as an operator."""
    solve = solver.solve
    return LinearOperator((size, size), solve, solve, solve, float, solve)


class _SparseSolver:
    def __init__(self, A: sp.csr_matrix, dim: int | None, inverse: Inverse) -> None:
        self.A, self.dim, self.inverse = A, dim, inverse

    def __reduce__(self) -> tuple:
        """The factors are stored outside Python, so a copy factorises again."""
        return create_solver, (self.A, self.dim)

    def solve(self, rhs: np.ndarray, transpose: bool = False) -> np.ndarray:
        if np.iscomplexobj(rhs) and not np.iscomplexobj(self.A):
            return self.solve(rhs.real, transpose) + 1j * self.solve(rhs.imag, transpose)
        columns, dtype = rhs if rhs.ndim == 2 else rhs[:, None], self.A.dtype
        # A backend's workspace is four times its right-hand sides.
        blocks = split_into_chunks(columns.shape[1], min(2 * len(rhs), CHUNK_SIZE // _MIN_BLOCK))
        if len(blocks) < 2:
            return self.inverse(np.ascontiguousarray(columns, dtype), transpose).reshape(rhs.shape)
        out = np.empty(rhs.shape, dtype)
        for block in blocks:
            out[:, block] = self.inverse(np.ascontiguousarray(rhs[:, block], dtype), transpose)
        return out


def is_symmetric(A: sp.csr_matrix) -> bool:
    """Tell whether `A` equals its unconjugated transpose, up to rounding errors."""
    probe = np.random.default_rng(0).uniform(1, 2, A.shape[0])
    limits = _SYMMETRY_RTOL * (compute_absolute_matrix(A) @ probe)
    return bool(np.all(abs(A @ probe - A.T @ probe) <= limits))


def compute_absolute_matrix(A: sp.csr_matrix) -> sp.csr_matrix:
    """``abs(A)``, without a copy of the indices or a search for duplicates."""
    return _replace_entries(A, abs(A.data))


def _replace_entries(A: sp.csr_matrix, data: np.ndarray) -> sp.csr_matrix:
    return type(A)((data, A.indices, A.indptr), A.shape)


def _list_backends(A: sp.csr_matrix, dim: int | None) -> list[tuple[str, Backend]]:
    """The backends to try, fastest first."""
    direct: list[tuple[str, Backend]] = [
        ("rslab", _factorize_rslab),
        ("rslab with perturbed pivots", _factorize_perturbed),
        ("SuperLU", _factorize_superlu),
    ]
    if dim == 3 and A.shape[0] > _MAX_DIRECT_UNKNOWNS_3D:
        return [("algebraic multigrid", _build_multigrid), *direct]
    return direct


def _check_backward_error(
    solver: _SparseSolver, magnitudes: sp.csr_matrix, weights: np.ndarray
) -> bool:
    """Tell whether inverse iteration is accurate and stays bounded, in at most two steps."""
    scale = weights**-0.5
    y = scale * np.random.default_rng(0).uniform(0.5, 1.5, len(weights))
    # The first step sees only the random vector's part in a null vector; the second, all of it.
    max_growths = _MAX_CONDITION * _MIN_OVERLAP / np.sqrt(len(y)), _MAX_CONDITION
    with np.errstate(all="ignore"):
        for max_growth in max_growths:
            b = weights * y / np.sqrt(weights @ abs(y) ** 2)
            y = solver.solve(b)
            error = np.max(scale * abs(solver.A @ y - b)) / np.max(scale * (magnitudes @ abs(y)))
            growth = np.sqrt(weights @ abs(y) ** 2)
            if error < _MAX_BACKWARD_ERROR and growth < max_growth:
                return True
    return False


def _factorize_rslab(
    A: sp.csr_matrix, dim: int | None, preconditioner: float | None = None
) -> Inverse:
    is_3d = dim == 3 or (dim is None and A.nnz > _MAX_2D_ROW_NONZEROS * A.shape[0])
    ordering = "metis" if is_3d else "amf"
    settings = rslab.Settings(ordering=ordering, preconditioner=preconditioner)
    _limit_rslab_threads()
    A = _drop_explicit_zeros(A)
    if is_symmetric(A):  # ldlt reads one triangle only
        ldlt = _analyze_pattern(A.T, "ldlt", ordering).factor(A.T, settings=settings)
        return lambda rhs, _: ldlt.solve_many(rhs)
    A = A.tocsc()
    lu = _analyze_pattern(A, "lu", ordering).factor(A, settings=settings)

    def apply_inverse(rhs: np.ndarray, transpose: bool) -> np.ndarray:
        if transpose:
            return np.array([lu.solve_transpose(b) for b in np.ascontiguousarray(rhs.T)]).T
        return lu.solve_many(rhs)

    return apply_inverse


def _limit_rslab_threads() -> None:
    """Its default ignores the user's limits. In a fork, it cannot stop the threads it inherited."""
    if _get_first_process_id() == os.getpid() and get_thread_count() < rslab.threads():
        rslab.set_threads(get_thread_count())


@cache
def _get_first_process_id() -> int:
    return os.getpid()


def _analyze_pattern(A: sp.csc_matrix, path: str, ordering: str) -> Any:
    """The ordering takes about half of a factorisation, and Newton's steps can share it."""
    analyze = partial(rslab.analyze, A, path=path, ordering=ordering)
    if A.nnz > _MAX_ANALYSIS_NONZEROS:
        return analyze()
    if path == "lu":  # the rows are matched by their values, if the diagonal is small
        sums = compute_absolute_matrix(A) @ np.ones(A.shape[1])
        if np.any(abs(A.diagonal()) < _MIN_DIAGONAL_FRACTION * sums):
            return analyze()
    return analysis_cache.get_entry((path, ordering, compute_digest(A.indptr, A.indices)), analyze)


def _drop_explicit_zeros(A: sp.csr_matrix) -> sp.csr_matrix:
    """Stored zeros couple independent components, which adds fill and spoils aggregation.

    A saddle point keeps them: its ordering is better with the full pattern of each cell.
    """
    if A.data.all() or not A.diagonal().all():
        return A
    A = A.copy()
    A.eliminate_zeros()
    return A


def _factorize_perturbed(A: sp.csr_matrix, dim: int | None) -> Inverse:
    """For a saddle point: perturb the zero pivots, and correct by iterative refinement."""
    approximate = _factorize_rslab(A, dim, preconditioner=_PIVOT_PERTURBATION)

    def apply_inverse(rhs: np.ndarray, transpose: bool) -> np.ndarray:
        X = approximate(rhs, transpose)
        for _ in range(2):
            X += approximate(np.ascontiguousarray(rhs - (A.T if transpose else A) @ X), transpose)
        return X

    return apply_inverse


def _factorize_superlu(A: sp.csr_matrix, dim: int | None) -> Inverse:
    lu = splu(A.tocsc())
    return lambda rhs, transpose: lu.solve(rhs, "T" if transpose else "N")


def _build_multigrid(A: sp.csr_matrix, dim: int | None) -> Inverse:
    if np.iscomplexobj(A) or A.diagonal().min() <= 0 or not is_symmetric(A):
        raise RuntimeError("Conjugate gradients need a positive definite matrix.")
    require_extra("amg", f"A 3D system of more than {_MAX_DIRECT_UNKNOWNS_3D:,} unknowns")
    import pyamg

    # Local weights need no random estimate of a spectral radius, so results repeat.
    preconditioner = pyamg.smoothed_aggregation_solver(
        _drop_explicit_zeros(A).copy(),
        smooth=("jacobi", {"weighting": "local"}),
        max_coarse=_MULTIGRID_COARSE_UNKNOWNS,
    ).aspreconditioner()
    # A singular matrix would converge for a consistent load, and does not for this one.
    _Multigrid(A, preconditioner, _RELAXED_RTOL)(A.diagonal()[:, None], False)
    return _Multigrid(A, preconditioner, _MULTIGRID_RTOL)


@dataclass(frozen=True, eq=False)
class _Multigrid:
    """An `Inverse` by preconditioned conjugate gradients, to the relative residual `rtol`."""

    A: sp.csr_matrix
    preconditioner: LinearOperator
    rtol: float

    def __call__(self, rhs: np.ndarray, transpose: bool) -> np.ndarray:
        return np.apply_along_axis(self._solve_column, 0, rhs)

    def _solve_column(self, b: np.ndarray) -> np.ndarray:
        x, status = cg(
            self.A, b, rtol=self.rtol, maxiter=_MULTIGRID_MAX_ITERATIONS, M=self.preconditioner
        )
        if status:
            raise RuntimeError("Multigrid did not converge. Pass solver=, or use a smaller mesh.")
        return x


def _build_singular_error(cause: str) -> np.linalg.LinAlgError:
    return np.linalg.LinAlgError(
        f"The system is singular: {cause}. With only Neumann conditions, fix a value with "
        "condense(A, b, D=...) or add a Robin term. If the mesh has an orphan node, which no "
        "cell uses, read it with gpfem.load_mesh or call mesh.remove_unused_nodes()."
    )
