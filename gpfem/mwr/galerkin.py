"""The Galerkin projection of V⁺ onto the trial space."""

from copy import copy
from functools import partial

import numpy as np
import scipy.sparse as sp

from ..fem.constraints import ConstraintMap
from ..fem.types import MatrixLike
from ..linalg.chunks import split_into_tiles
from ..linalg.matrix_free import MatrixFreeOperator
from ..linalg.scatter import multiply_gathered, stack_rows, stack_tiles, take_scaled_rows
from ..linalg.solvers import LinearSolver, relax_solver
from .base import TrialProjection


class GalerkinProjection(TrialProjection):
    """R: the discrete solution whose data come from the argument.

    It is computed as ``R w = I_h w + D̂⁻¹ B[w - I_h w, ψ]``, which leaves trial functions
    unchanged whatever quadrature assembled D̂. A condensed system has lost its Dirichlet
    columns, so B does not depend on the values of w between the Dirichlet nodes.

    Parameters
    ----------
    prolongation, restriction
        Π, (N⁺, N), and I_h, (N, N⁺).
    equations
        B, between the trial space's test functions and the unknowns of V⁺.
    solver
        D̂⁻¹.
    trial, enriched
        The constraints on the two spaces.
    """

    def __init__(
        self,
        prolongation: sp.csr_matrix,
        restriction: sp.csr_matrix,
        equations: MatrixLike,
        solver: LinearSolver,
        trial: ConstraintMap,
        enriched: ConstraintMap,
    ) -> None:
        super().__init__(prolongation, equations.dtype)
        self._restriction, self._equations, self._solver = restriction, equations, solver
        self._trial, self._enriched = trial, enriched

    def compute_coefficients(self, w: np.ndarray, scales: np.ndarray) -> np.ndarray:
        get_rows = partial(take_scaled_rows, np.ascontiguousarray(w), scales)
        free = self._enriched.free_dofs

        def compute_surplus(unknowns: np.ndarray) -> np.ndarray:
            dofs = free.take(unknowns)
            surplus = self.prolongation[dofs] @ values
            return np.subtract(get_rows(dofs), surplus, out=surplus)

        count, B = w.shape[1], self._equations
        values = stack_tiles(
            self._restriction.shape[0],
            count // 2,
            lambda tile: multiply_gathered(self._restriction[tile], get_rows),
        )
        if isinstance(B, MatrixFreeOperator):  # the surplus would be the largest array of all
            loads = B.apply_to_rows(compute_surplus, count)
        else:
            surplus = stack_rows(compute_surplus, np.arange(len(free)), count)
            loads = B @ self._enriched.append_multipliers(surplus)
        solution, dofs = self._solver.solve(loads), self._trial.free_dofs
        out = values.astype(np.result_type(values, solution), copy=False)
        for tile in split_into_tiles(len(dofs), count):
            out[dofs[tile]] += solution[tile]
        return out

    def relax_accuracy(self) -> GalerkinProjection:
        other = copy(self)
        other._solver = relax_solver(self._solver)
        return other

    def compute_adjoint_residual(self, weights: np.ndarray) -> np.ndarray:
        """(I - R)ᵀ `weights`: the residual in V⁺ of a functional's discrete adjoint solution."""
        return self.complement.rmatmat(weights.conj()[:, None])[:, 0].conj()

    def _apply_adjoint(self, coefficients: np.ndarray) -> np.ndarray:
        c = coefficients.conj()
        adjoint = self._solver.solve(self._trial.reduce_vector(c), transpose=True)
        out = self._enriched.expand_vector(self._equations.T @ adjoint)
        return (out + self._restriction.T @ (c - self.prolongation.T @ out)).conj()
