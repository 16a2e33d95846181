"""A prior with its observations. All are conditioned on at once, so their order cannot matter."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from ..errors import EstimationError
from ..estimators.base import ErrorEstimate
from ..fem.views import FieldSet
from ..gp.distribution import Distribution
from ..gp.fitting import maximize_likelihood
from ..gp.gaussian import MESH
from ..quantities.reactions import Names
from .conditioned import Conditioned
from .joint import CrossCovariance, Joint, compute_cross_covariances, join_noise_covariances
from .observations import Observations
from .update import Update

_MAX_FIT_ROUNDS = 12  # of rebuilding the prior; two or three are usual
_SCALE_RTOL = 0.01  # relative change at which a fitted scale has converged
_FIT_NUGGET = 0.01  # of the mesh error's std; separates exact readings that outnumber V⁺'s DOFs
_INITIAL_NOISE_FRACTIONS = 1, 0.1, 0.01  # of the residual, as starting points of the fit
_SEARCH_RANGE = 1e4  # factor on either side of a starting point


@dataclass(frozen=True, eq=False)
class JointPrior:
    """The distribution of the solution and its inputs, given the discrete equations.

    Attributes
    ----------
    estimate
        The numerical error behind the "mesh" part of the `distribution`.
    fields, distribution
        The maps from a vector of coefficients to values, and that vector's distribution.
    build_corrected
        Returns the prior around the corrected solution.
    constraints
        Observations that belong to the model, such as a heat balance.
    inputs
        The uncertain inputs, if any.
    lift
        With inputs, the map from the coefficients to those of the `estimate`.
    base
        For inputs that enter nonlinearly, the prior with them fixed.
    """

    estimate: ErrorEstimate
    fields: FieldSet
    distribution: Joint
    build_corrected: Callable[[], JointPrior]
    constraints: tuple[Observations, ...] = ()
    inputs: InputModel | None = None
    lift: sp.csr_matrix | None = None
    base: JointPrior | None = None


class InputModel(Protocol):
    """What conditioning needs of the uncertain inputs."""

    @property
    def scales(self) -> Mapping[str, float]:
        """The current value of each input's scale that is left to be fitted."""

    @property
    def bounded_names(self) -> list[str]:
        """The inputs that are uniform, not Gaussian."""

    def rebuild_prior(self, scales: Mapping[str, float]) -> JointPrior:
        """The same prior with other `scales`."""

    def relinearize_prior(
        self, prior: JointPrior, observations: tuple[Observations, ...]
    ) -> JointPrior:
        """The linearisation that suits the `observations`; `prior` itself, if that is exact."""

    def rescale_prior(self, prior: JointPrior, conditioned: Conditioned) -> JointPrior:
        """With a numerical error that suits the `conditioned` inputs; `prior`, if that has one."""

    def estimate_reaction(
        self, prior: JointPrior, distribution: Distribution, boundary: Names, component: int | None
    ) -> tuple[float, float]:
        """A reaction's mean and std, under this `distribution` of the `prior`'s coefficients."""


@dataclass(frozen=True, eq=False)
class ConditioningState:
    """A `prior`, the user's `observations`, and the hyperparameters `fitted` to them.

    `sensors` caches the prior's covariance with its constraints and the leading observations.
    """

    prior: JointPrior
    observations: tuple[Observations, ...] = ()
    sensors: tuple[CrossCovariance, ...] = ()
    fitted: Mapping[str, float | tuple[float, ...]] = field(default_factory=dict)

    @property
    def unknown_scales(self) -> dict[str, float]:
        return dict(self.prior.inputs.scales) if self.prior.inputs else {}

    @property
    def reading_count(self) -> int:
        return sum(len(group.values) for group in self.observations)

    @property
    def constraint_count(self) -> int:
        return sum(len(group.values) for group in self.prior.constraints)

    def add_observations(
        self, observations: Observations, rows: sp.csr_matrix
    ) -> ConditioningState:
        """The state with more `observations`, whose `rows` on this prior are given."""
        if self.prior.inputs and (names := self.prior.inputs.bounded_names):
            raise ValueError(
                f"Input {names[0]!r} is uniform, and only Gaussian priors can be "
                "conditioned. Use sample(), or gpfem.Parametric with the same features."
            )
        added = CrossCovariance.from_rows(self.prior.distribution, rows, observations.noise)
        sensors = (*self._complete_sensors().sensors, added)
        return replace(self, observations=(*self.observations, observations), sensors=sensors)

    def transfer_observations(self, prior: JointPrior) -> ConditioningState:
        """The user's observations, on another `prior`."""
        return ConditioningState(prior, self.observations)

    def fit_and_condition(self) -> tuple[ConditioningState, Conditioned | None]:
        """Fit the hyperparameters that were left out, and condition; None without any data."""
        if not self._groups or (self.unknown_scales and not self.observations):
            return self, None
        prior = self.prior
        if prior.inputs and self.observations:
            prior = prior.inputs.relinearize_prior(prior, self.observations)
        state = (
            self if prior is self.prior else self.transfer_observations(prior)
        )._complete_sensors()
        for _ in range(_MAX_FIT_ROUNDS):
            factors, noises = state._fit_hyperparameters()
            inputs = state.prior.inputs
            if not inputs or all(abs(np.log(f)) < _SCALE_RTOL for f in factors.values()):
                break
            # The mesh error grows with the inputs, so the prior is built again.
            scales = {name: factors[name] * scale for name, scale in inputs.scales.items()}
            state = state.transfer_observations(inputs.rebuild_prior(scales))._complete_sensors()
        else:
            raise EstimationError(f"The scales of {list(factors)} did not converge. Give them.")
        pairs = zip(state._groups, noises, strict=True)
        stds = tuple(float(np.sqrt(noise[0])) for group, noise in pairs if group.noise is None)
        fitted_noise = {"noise_std": stds[0] if len(stds) == 1 else stds} if stds else {}
        conditioned = Conditioned(
            state.prior.distribution,
            state.sensors,
            state._values,
            join_noise_covariances(noises),
            state.constraint_count,
            state.prior.estimate.remainder_fractions,
        )
        if inputs and (prior := inputs.rescale_prior(state.prior, conditioned)) is not state.prior:
            return state.transfer_observations(prior).fit_and_condition()
        return replace(state, fitted={**state.unknown_scales, **fitted_noise}), conditioned

    @property
    def _groups(self) -> tuple[Observations, ...]:
        return *self.prior.constraints, *self.observations

    @property
    def _values(self) -> np.ndarray:
        return np.concatenate([group.values for group in self._groups])

    def _complete_sensors(self) -> ConditioningState:
        prior = self.prior
        added = (
            CrossCovariance.from_rows(
                prior.distribution, group.build_rows(prior.fields), group.noise
            )
            for group in self._groups[len(self.sensors) :]
        )
        return replace(self, sensors=(*self.sensors, *added))

    def _fill_noises(self, fitted_stds: Iterable[float]) -> list[np.ndarray]:
        """The noise of each group, with one of `fitted_stds` for each that has none."""
        stds = iter(fitted_stds)
        return [
            np.full(len(group.values), next(stds) ** 2) if group.noise is None else group.noise
            for group in self._groups
        ]

    def _fit_hyperparameters(self) -> tuple[dict[str, float], list[np.ndarray]]:
        """By maximum likelihood, a factor on each unknown scale, and the noise of each group."""
        names, prior = list(self.unknown_scales), self.prior.distribution
        noise_count = sum(group.noise is None for group in self._groups)
        if not names and not noise_count:
            return {}, self._fill_noises(())
        rows, start = sp.vstack([s.rows for s in self.sensors], "csr"), self.constraint_count
        residual = self._values - prior.compute_mean(rows)
        if self.reading_count <= len(names) + noise_count or not residual[start:].any():
            raise ValueError(
                f"Too few readings differ from the prior mean to fit {names or 'noise_std'}. "
                "Give these parameters, or condition on more readings in one call."
            )
        grams = compute_cross_covariances(prior, self.sensors, rows)
        known = sum(gram for name, gram in grams.items() if name not in names)
        nugget = sp.diags(_FIT_NUGGET * np.sqrt(abs(grams[MESH].diagonal())), format="csr")

        def compute_objective(p: np.ndarray) -> float:
            gram = known + join_noise_covariances(self._fill_noises(p[len(names) :]))
            gram = gram + sum(f**2 * grams[name] for name, f in zip(names, p, strict=False))
            # The logarithms keep a scale that the readings cannot distinguish from zero about one
            # standard error above it, where the likelihood alone would collapse the interval.
            return Update(gram, residual, nugget).compute_log_likelihood(start) + np.log(p).sum()

        size = np.sqrt(np.mean(abs(residual[start:]) ** 2))
        stds = np.sqrt([grams[name].diagonal()[start:].mean() for name in names])
        if not stds.all():
            raise ValueError(f"No sensor sees input {names[np.argmin(stds)]!r}. Give its scale.")
        starts = np.array(
            [[*(size / stds), *[f * size] * noise_count] for f in _INITIAL_NOISE_FRACTIONS]
        )
        best = maximize_likelihood(
            compute_objective, starts, np.full(starts.shape[1], _SEARCH_RANGE)
        )
        return dict(zip(names, best, strict=False)), self._fill_noises(best[len(names) :])
