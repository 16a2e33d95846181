"""The interface of an error estimator: all that the prior and the posterior know of one.

To add an estimator, implement `ErrorEstimate` and return it from `select.estimate_error`, or pass
it to `posterior.build_posterior`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np

from ..fem.field import Field
from ..fem.types import PointFunction
from ..gp.gaussian import ESTIMATE, MESH, ModeLabel
from ..mwr.base import TrialProjection
from ..problems.base import Problem

if TYPE_CHECKING:
    from .geometry import GeometryEstimate

# Relative changes of the estimated error from one round of refinement to the next.
CONVERGENCE_RTOL = 0.1  # below this, another round would not change the coverage
MAX_RELATIVE_CHANGE = 0.35  # above this, a 95% interval may miss what further rounds would add


class ErrorMode(NamedTuple):
    """One vector, (N⁺,), of the prior's low-rank component. Its coefficient is standard normal.

    Attributes
    ----------
    kind
        "estimate" for a signed estimate of the error. Otherwise the cause of an uncertainty in
        that estimate: "extrapolation", "alternative", "data" or "rounding".
    source
        Its key in `Posterior.variance_split`: "mesh", "geometry" or the name of a step.
    """

    vector: np.ndarray
    kind: str
    source: str = MESH

    @property
    def label(self) -> ModeLabel:
        return ModeLabel(self.kind, self.source)


@dataclass(frozen=True, eq=False)
class ErrorModes:
    """The scales of the series prior.

    Attributes
    ----------
    low_rank
        The correlated component. It holds at least the estimate of the "mesh" error.
    noise_scale
        γ, (N⁺,): the size of the uncorrelated component at each DOF of V⁺.
    """

    low_rank: tuple[ErrorMode, ...]
    noise_scale: np.ndarray

    @cached_property
    def estimate(self) -> np.ndarray:
        """ê, (N⁺,): the estimates of all sources, summed."""
        return np.sum([mode.vector for mode in self.low_rank if mode.kind == ESTIMATE], axis=0)


class RemainderFractions(NamedTuple):
    """The part of the exact solution outside V⁺, as a fraction of ê.

    Attributes
    ----------
    dense_sensors
        For sensors that are dense and accurate enough to measure that part.
    sparse_sensors
        For sensors that are not.
    """

    dense_sensors: float
    sparse_sensors: float


class EnrichedOperator(Protocol):
    """The queries that need the problem's operator on V⁺."""

    @property
    def problem(self) -> Problem:
        """The solved problem."""

    def compute_energies(self, estimates: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The squared energy norm on each of the user's cells, summed over all columns.

        `estimates` and `noise`, (N⁺, k) each, hold the estimated errors and the other modes.
        """

    def compute_adjoint_residual(self, weights: np.ndarray) -> np.ndarray:
        """The residual in V⁺, (N⁺,), of the discrete adjoint solution for a functional."""

    def interpolate_function(self, function: PointFunction) -> np.ndarray | None:
        """The coefficients, (N⁺,), of a function of points; None if V⁺ is not a nodal space."""


class ErrorEstimate(Protocol):
    """The error of a finite-element solution u_h, as N⁺ coefficients in an enriched space V⁺."""

    @property
    def field(self) -> Field:
        """The map from the coefficients to values on the user's mesh."""

    @property
    def prolonged_solution(self) -> np.ndarray:
        """u_h in V⁺, (N⁺,)."""

    @property
    def modes(self) -> ErrorModes:
        """The estimated error and its uncertainty."""

    @property
    def remainder_fractions(self) -> RemainderFractions:
        """What V⁺ misses of the exact solution."""

    @property
    def operator(self) -> EnrichedOperator | None:
        """None, if the estimate does not come from one linear operator."""

    @property
    def geometry(self) -> GeometryEstimate | None:
        """The exact domain and the solutions on it; None, if the mesh is the domain."""

    def build_projection(self, name: str) -> TrialProjection:
        """The projection onto the trial space that `gpfem.solve` calls `name`."""

    def estimate_next_level(self) -> ErrorEstimate:
        """Take the corrected solution as u_h, and estimate its error in turn."""


@dataclass(frozen=True, eq=False)
class EstimateWrapper:
    """An `ErrorEstimate` that forwards to an `inner` one whatever a subclass does not override."""

    inner: ErrorEstimate

    @property
    def field(self) -> Field:
        return self.inner.field

    @property
    def prolonged_solution(self) -> np.ndarray:
        return self.inner.prolonged_solution

    @property
    def modes(self) -> ErrorModes:
        return self.inner.modes

    @property
    def remainder_fractions(self) -> RemainderFractions:
        return self.inner.remainder_fractions

    @property
    def operator(self) -> EnrichedOperator | None:
        return self.inner.operator

    @property
    def geometry(self) -> GeometryEstimate | None:
        return self.inner.geometry

    def build_projection(self, name: str) -> TrialProjection:
        return self.inner.build_projection(name)

    def estimate_next_level(self) -> Self:
        return replace(self, inner=self.inner.estimate_next_level())
