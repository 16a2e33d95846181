"""Inference for a simulation, whose sources of error share one mode."""

import numpy as np
import scipy.sparse as sp

from ..conditioning.state import ConditioningState
from ..estimators.base import ErrorEstimate
from ..estimators.simulation.combined import COMBINED, SHARE
from ..gp.gaussian import MESH
from ..posterior import Posterior
from ..posterior.series_inference import SeriesInference, build_error_prior


class SimulationInference(SeriesInference):
    """Attributes the variance of the summed error to its sources, by their squares in each row."""

    def split_variance(self, rows: sp.csr_matrix) -> dict[str, np.ndarray]:
        variances = super().split_variance(rows)
        if (combined := variances.pop(COMBINED, None)) is None:
            return variances
        shares = (mode for mode in self.estimate.modes.low_rank if mode.kind == SHARE)
        squares = {
            mode.source: abs(rows[:, : len(mode.vector)] @ mode.vector) ** 2 for mode in shares
        }
        squares[MESH] = np.where(sum(squares.values()) > 0, squares.get(MESH, 0), 1)
        total = sum(squares.values())
        return {
            name: variance + combined * (squares.get(name, 0) / total)
            for name, variance in variances.items()
        }


def build_simulation_posterior(estimate: ErrorEstimate, u: np.ndarray) -> Posterior:
    """The posterior of the solution `u` (N,)."""
    state = ConditioningState(build_error_prior(estimate))
    return Posterior(SimulationInference(state, fem_solution=u))
