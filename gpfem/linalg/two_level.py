"""Solve in an enriched space with the solver of a coarse one."""

import logging

import numpy as np
import scipy.sparse as sp
from scipy.linalg import get_blas_funcs

from .matrix_free import MatrixFreeOperator
from .solvers import LinearSolver, create_solver

logger = logging.getLogger(__name__)

_DIRECT_BELOW = 3000  # unknowns; iterating costs more there
_MAX_BLOCK_FRACTION = 1 / 1.2  # of the unknowns; a larger block costs as much as the whole
_MIN_ITERATIONS = 3  # for slowly converging modes to dominate the residual
_FAST_ITERATIONS = 10  # fast convergence needs at most these; after them its rate is known
_MAX_ITERATIONS = {1: 30, 2: 30, 3: 100}  # by dimension: the cost of a factorisation
_KRYLOV_NUMBERS, _MIN_KRYLOV_VECTORS = 2e8, 20  # the memory for search directions: 3 GB
# Over the absolute row sum, which bounds the spectrum for any element, and more loosely in 3D.
_JACOBI_DAMPING = {1: 1.5, 2: 1.5, 3: 1.9}
_APPROXIMATE_RTOL = 0.2  # relative error; enough for a mode that is itself only a guess
_ROUNDING_RTOL = 1e-12  # relative residual at which nothing but rounding errors remains
_MAX_RATE = 1 - 1e-9  # keeps the error bound finite if the residual stagnates


class TwoLevelSolver:
    """A Krylov method, preconditioned by smoothing around a coarse solve.

    Parameters
    ----------
    A
        The enriched matrix, (n, n).
    prolongation, coarse_rows
        The embedding P of the coarse space, (n, m); and ``P.T @ A``.
    coarse
        The factorised coarse matrix, (m, m).
    block
        Unknowns that Jacobi's method cannot smooth, as on a graded patch. They are solved for, so
        their entries must all be stored.
    dim
        As for `create_solver`.
    """

    def __init__(
        self,
        A: MatrixFreeOperator,
        prolongation: sp.csr_matrix,
        coarse_rows: MatrixFreeOperator | sp.csr_matrix,
        coarse: LinearSolver,
        block: np.ndarray,
        dim: int,
    ) -> None:
        self._A, self._prolongation, self._coarse_rows, self._coarse = (
            A,
            prolongation,
            coarse_rows,
            coarse,
        )
        self._direct: LinearSolver | None = None
        self._dim, self._is_cycle_accurate, self._has_fast_convergence = dim, False, False
        if A.shape[0] < max(_DIRECT_BELOW, len(block) / _MAX_BLOCK_FRACTION):
            self._direct = create_solver(A.tocsr(), dim)
            return
        self._block, self._patch = block, create_solver(A.stored[block][:, block], dim)
        self._jacobi = (
            _JACOBI_DAMPING[dim] / A.get_absolute_row_sums() * np.sign(A.diagonal()).conj()
        )

    def solve(self, b: np.ndarray, rtol: float) -> np.ndarray:
        """Solve to about `rtol` in the solution; directly, where the iteration is slow."""
        if self._direct is None:
            if (x := self._run_gcr(b, rtol)) is not None:
                return x
            self._direct = create_solver(self._A.tocsr(), self._dim)
        return self._direct.solve(b)

    @property
    def is_cycle_accurate(self) -> bool:
        """Whether one cycle came within 50% of an accurate solution, or the solve is direct."""
        return self._is_cycle_accurate or self._direct is not None

    def solve_approximately(self, b: np.ndarray, negligible_norm: float = 0) -> np.ndarray:
        """Solve to about 20%: by one cycle, if that was enough for another right-hand side.

        Where the iteration was fast, a solution below the `negligible_norm` gets only half a cycle.
        """
        if self._is_cycle_accurate or (self._has_fast_convergence and negligible_norm):
            x = self._start_cycle(b)
            if np.linalg.norm(x) < negligible_norm:
                return x
            if self._is_cycle_accurate:
                return self._finish_cycle(x, b)
        return self.solve(b, _APPROXIMATE_RTOL)

    def _run_gcr(self, b: np.ndarray, rtol: float) -> np.ndarray | None:
        """Minimise the scaled residual r over a growing Krylov space (GCR).

        Thin cells and locking leave modes that hold most of the error and little of the residual.
        They appear as slow convergence once the others are gone, so that tightens the tolerance.
        """
        scale, x = np.sqrt(abs(self._jacobi)), np.zeros(len(b), np.result_type(b, self._A.dtype))
        history: list[tuple[np.ndarray, np.ndarray, float]] = []
        r, axpy = scale * b, get_blas_funcs("axpy", (x,))  # in place, with no temporary array
        residual_norms = [np.linalg.norm(r)]
        max_iterations = int(
            np.clip(_KRYLOV_NUMBERS / len(b), _MIN_KRYLOV_VECTORS, _MAX_ITERATIONS[self._dim])
        )
        while residual_norms[-1] > _ROUNDING_RTOL * residual_norms[0]:
            if len(history) >= _MIN_ITERATIONS:
                rate = min(max(np.divide(residual_norms[-2:], residual_norms[-3:-1])), _MAX_RATE)
                error_ratio = residual_norms[-1] / (residual_norms[0] * rtol * (1 - rate) ** 2)
                if error_ratio <= 1:
                    break
                if len(history) == max_iterations or (
                    len(history) >= _FAST_ITERATIONS
                    and error_ratio * rate ** (2 * max_iterations) > 1
                ):
                    logger.info("Two-level iteration too slow, at rate %.2f; factorising", rate)
                    return None
            residual = r / scale
            step = self._finish_cycle(self._start_cycle(residual), residual)
            image = scale * (self._A @ step)
            for old_step, old_image, square in history:
                overlap = np.vdot(old_image, image) / square
                step, image = axpy(old_step, step, a=-overlap), axpy(old_image, image, a=-overlap)
            history.append((step, image, np.vdot(image, image).real))
            length = np.vdot(image, r) / history[-1][2]
            x, r = axpy(step, x, a=length), axpy(image, r, a=-length)
            residual_norms.append(np.linalg.norm(r))
        if rtol < _APPROXIMATE_RTOL / 2 and 0 < len(history) <= _FAST_ITERATIONS:
            self._has_fast_convergence = True
            self._is_cycle_accurate = bool(
                np.linalg.norm(x - history[0][0]) < np.linalg.norm(x) / 2
            )
        logger.debug("Two-level iteration: %d unknowns, %d iterations", len(b), len(history))
        # Integrals of the error can be far smaller than the error, so leave no smooth residual.
        return self._apply_coarse_correction(x + self._apply_smoother(r / scale), b)

    def _start_cycle(self, b: np.ndarray) -> np.ndarray:
        return self._apply_coarse_correction(self._apply_smoother(b), b)

    def _finish_cycle(self, x: np.ndarray, b: np.ndarray) -> np.ndarray:
        x += self._apply_smoother(b - self._A @ x)
        return x

    def _apply_coarse_correction(self, x: np.ndarray, b: np.ndarray) -> np.ndarray:
        out = self._prolongation @ self._coarse.solve(
            self._prolongation.T @ b - self._coarse_rows @ x
        )
        return np.add(out, x, out=out)

    def _apply_smoother(self, r: np.ndarray) -> np.ndarray:
        x = self._jacobi * r
        x[self._block] = self._patch.solve(r[self._block])
        return x
