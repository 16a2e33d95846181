"""What `adapt` makes small: a norm of the error, or the interval of one quantity."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..estimators.base import ErrorEstimate
from ..fem.field import get_assembler
from ..fem.types import Form
from ..linalg.precision import TINY
from ..posterior import Posterior, get_estimate
from ..posterior.summary import Quantity, check_quantity
from ..quantities.peaks import Peak
from .common import Z95, compute_solution_norm
from .indicators import compute_error_indicators
from .problem import Result

_NORM_MARGIN = 1.03  # factor on an estimated norm, for the part of the error that V⁺ misses
_POLLUTION_WEIGHT = 0.25  # of the indicators of a peak: the part that follows the global error


@dataclass(frozen=True)
class Measurement:
    """A goal's `error` and the `size` of its value on one mesh, and each cell's part in the error.

    Attributes
    ----------
    power
        The indicators sum to this power of the error.
    order
        Of convergence in h, over the degree p: the factor on p, and the term added to it.
    """

    error: float
    size: float
    compute_indicators: Callable[[], np.ndarray]
    power: int
    order: tuple[int, int]


class Goal(Protocol):
    def measure_error(self, result: Result) -> Measurement:
        """The error that the tolerance bounds."""

    def measure_mode(self, estimate: ErrorEstimate, mode: np.ndarray) -> float:
        """The effect on that error of one `mode`, on a scale common to all modes."""


@dataclass(frozen=True)
class NormGoal:
    """A `norm` of the error. `system` gives that of the solution, if `is_relative`."""

    norm: str
    system: Callable
    is_relative: bool

    def measure_error(self, result: Result) -> Measurement:
        posterior = result.posterior
        error = _NORM_MARGIN * float(posterior.error(self.norm))
        size = compute_solution_norm(self.system, posterior, self.norm) if self.is_relative else 0
        return Measurement(
            error,
            size,
            lambda: compute_error_indicators(get_estimate(posterior), self.norm, None),
            2,
            (1, self.norm == "L2"),
        )

    def measure_mode(self, estimate: ErrorEstimate, mode: np.ndarray) -> float:
        column = mode[:, None]
        if self.norm == "energy" and estimate.operator:
            return float(np.sqrt(estimate.operator.compute_energies(column, column[:, :0]).sum()))
        return float(np.sqrt(estimate.field.compute_squared_norms(column, self.norm != "L2").sum()))


@dataclass(frozen=True)
class FunctionalGoal:
    """Half the width of the 95% interval of a linear `form`."""

    form: Form

    def measure_error(self, result: Result) -> Measurement:
        posterior = result.posterior
        quantity = posterior.functional(self.form)
        return Measurement(
            Z95 * quantity.std(),
            abs(quantity.mean()),
            lambda: compute_error_indicators(get_estimate(posterior), "L2", self.form),
            1,
            (2, 0),
        )

    def measure_mode(self, estimate: ErrorEstimate, mode: np.ndarray) -> float:
        return float(Z95 * abs(estimate.field.weights(get_assembler(self.form)) @ mode))


@dataclass(frozen=True)
class QuantityGoal:
    """The same for what `function` returns for the posterior; with None, for the eigenvalue."""

    function: Callable[[Posterior], Quantity] | None

    def measure_error(self, result: Result) -> Measurement:
        posterior = result.posterior
        quantity = result.eigenvalue if self.function is None else self.function(posterior)
        check_quantity("quantity=", quantity)

        def compute_indicators() -> np.ndarray:
            # The errors of an eigenvalue, an energy and a reaction are of the size of the energy's.
            estimate = get_estimate(posterior)
            norm = "L2" if len(estimate.field.gradient_null_space) else "H1"
            indicators = compute_error_indicators(estimate, norm, None)
            if not isinstance(quantity, Peak):
                return indicators
            local = quantity.cell_errors**2
            return local / (local.sum() + TINY) + _POLLUTION_WEIGHT * indicators / (
                indicators.sum() + TINY
            )

        powers = (2, (1, 0)) if isinstance(quantity, Peak) else (1, (2, 0))
        return Measurement(Z95 * quantity.std(), abs(quantity.mean()), compute_indicators, *powers)

    def measure_mode(self, estimate: ErrorEstimate, mode: np.ndarray) -> float:
        has_gradient = not len(estimate.field.gradient_null_space)
        return float(
            np.sqrt(estimate.field.compute_squared_norms(mode[:, None], has_gradient).sum())
        )
