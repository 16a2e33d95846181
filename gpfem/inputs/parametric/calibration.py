"""The most probable coordinates of the inputs given observations, by Gauss-Newton iteration."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import cho_factor, cho_solve

from ...conditioning.joint import join_noise_covariances
from ...conditioning.observations import Observations
from ...errors import EstimationError
from ...linalg.precision import TINY
from .expansions import Coordinates
from .forward import ForwardModel, IndefiniteError, SolvedModel
from .linearization import compute_jacobian

logger = logging.getLogger(__name__)

STEP_TOLERANCE = 0.1  # posterior standard deviations; a shorter step has converged
_MAX_ITERATIONS = 40  # five to ten are usual
_MAX_HALVINGS = 10  # of one step, in the line search
_MAX_STEP = 3.0  # prior standard deviations, root mean square; keeps a trial solve meaningful
_JITTER = 1e-10  # of the largest variance; the numerical error's covariance may be singular


class Estimate(NamedTuple):
    """The coordinates `xi`, the solution there, ∂u/∂ξ, and the posterior's precision."""

    xi: np.ndarray
    solved: SolvedModel
    jacobian: np.ndarray
    precision: np.ndarray

    @property
    def root(self) -> np.ndarray:
        """The principal axes of the posterior, each times its standard deviation."""
        precisions, axes = np.linalg.eigh(self.precision)
        return axes / np.sqrt(precisions)

    def measure_distance(self, xi: np.ndarray) -> float:
        """From `xi`, in posterior std: the root mean square over the observed directions."""
        step, rank = self.xi - xi, np.trace(np.eye(len(xi)) - np.linalg.inv(self.precision))
        return float(np.sqrt(step @ self.precision @ step / max(rank, 1)))


@dataclass(frozen=True, eq=False)
class LeastSquaresProblem:
    """Minimise |ξ|² + rᵀ C⁻¹ r, for r = `targets` - `on_solution` u(ξ) - `on_coordinates` ξ.

    C is the `error_covariance` of the numerical solution at the sensors, plus their noise.
    """

    forward: ForwardModel
    coordinates: Coordinates
    observations: tuple[Observations, ...]
    targets: np.ndarray
    on_solution: sp.csr_matrix
    on_coordinates: np.ndarray
    error_covariance: np.ndarray

    def find_minimum(self, xi: np.ndarray, solved: SolvedModel) -> Estimate:
        """Start from `xi`, where the solution is `solved`."""
        for iteration in range(_MAX_ITERATIONS):
            jacobian, residual = (
                compute_jacobian(solved, self.coordinates, xi),
                self._compute_residual(xi, solved),
            )
            factor = self._factorize_covariance(residual)
            design = self.on_solution @ jacobian + self.on_coordinates
            weighted = cho_solve(factor, design)
            estimate = Estimate(xi, solved, jacobian, np.eye(len(xi)) + design.T @ weighted)
            step = np.linalg.solve(estimate.precision, weighted.T @ residual - xi)
            distance = estimate.measure_distance(xi + step)
            logger.info("Gauss-Newton iteration %d: step of %.3g std", iteration + 1, distance)
            if distance < STEP_TOLERANCE:
                return estimate
            if (result := self._search_line(xi, solved, step, factor)) is None:
                break
            xi, solved = result
        raise EstimationError(
            f"The Gauss-Newton iteration for the inputs {[*self.coordinates.expansions]} did not "
            "converge. Check the readings and noise_std, give priors nearer to the expected "
            "values, and pass positive=True for a quantity that cannot be negative."
        )

    def _compute_residual(self, xi: np.ndarray, solved: SolvedModel) -> np.ndarray:
        return self.targets - self.on_solution @ solved.u - self.on_coordinates @ xi

    def _factorize_covariance(self, residual: np.ndarray) -> tuple[np.ndarray, bool]:
        """C. A noise that is left to be fitted takes the size of its residuals."""
        ends = np.cumsum([len(group.values) for group in self.observations])[:-1]
        noises = [
            np.full(len(part), np.mean(part**2)) if group.noise is None else group.noise
            for group, part in zip(self.observations, np.split(residual, ends), strict=True)
        ]
        cov = self.error_covariance + join_noise_covariances(noises)
        floor = _JITTER * (cov.diagonal() + _JITTER * self.targets**2) + TINY
        return cho_factor(cov + np.diag(floor))

    def _search_line(
        self, xi: np.ndarray, solved: SolvedModel, step: np.ndarray, factor: tuple[np.ndarray, bool]
    ) -> tuple[np.ndarray, SolvedModel] | None:
        def compute_objective(xi: np.ndarray, solved: SolvedModel) -> float:
            residual = self._compute_residual(xi, solved)
            return xi @ xi + residual @ cho_solve(factor, residual)

        before = compute_objective(xi, solved)
        step = step * min(1, _MAX_STEP / np.sqrt(np.mean(step**2)))
        for halving in range(_MAX_HALVINGS):
            trial = xi + step / 2**halving
            try:
                other = self.forward(self.coordinates.compute_values(trial))
            except np.linalg.LinAlgError, IndefiniteError:
                continue
            if compute_objective(trial, other) < before:
                return trial, other
        return None
