"""Inference under the series prior: Corollary 4, then any observations."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp

from ..conditioning.conditioned import Conditioned
from ..conditioning.joint import Joint
from ..conditioning.observations import Observations
from ..conditioning.state import ConditioningState, JointPrior
from ..errors import EstimationError
from ..estimators.base import ErrorEstimate
from ..estimators.scaling import select_scale
from ..fem.field import assemble_weights
from ..fem.types import Form
from ..fem.views import SOLUTION, FieldSet, View
from ..gp.distribution import Distribution
from ..gp.gaussian import ESTIMATE, MESH
from ..linalg.threads import limit_blas_threads
from ..priors.series import condition_series_prior
from ..quantities.integrals import estimate_unresolved_std


@limit_blas_threads()
def build_error_prior(estimate: ErrorEstimate, projection: str = "galerkin") -> JointPrior:
    """The distribution of a solution whose only uncertainty is its numerical error."""
    P = estimate.build_projection(projection)
    space = estimate.field.space if estimate.field.lift is None else None
    error = condition_series_prior(estimate.prolonged_solution, estimate.modes, P, space)
    fields, correct = (
        FieldSet({SOLUTION: estimate.field}),
        partial(_correct_prior, estimate, projection),
    )
    return JointPrior(estimate, fields, Joint({MESH: error}), correct)


def _correct_prior(estimate: ErrorEstimate, projection: str) -> JointPrior:
    """Without the recovery constraint the mean is u⁺, and its error is estimated as u_h's was."""
    return build_error_prior(estimate.estimate_next_level(), projection)


@dataclass(frozen=True, eq=False)
class SeriesInference:
    """An `Inference`: the prior of `state`, or that prior `conditioned` on its observations."""

    state: ConditioningState
    conditioned: Conditioned | None = None
    fem_solution: np.ndarray | None = None

    kernel = None

    @classmethod
    def from_state(cls, state: ConditioningState) -> SeriesInference:
        return cls(*state.fit_and_condition())

    @property
    def fields(self) -> FieldSet:
        return self.state.prior.fields

    @property
    def estimate(self) -> ErrorEstimate:
        return self.state.prior.estimate

    @property
    def distribution(self) -> Distribution:
        if self.conditioned is None and self.state.prior.inputs is None:
            return self._prior.parts[MESH]
        return self._get_joint()

    @cached_property
    def scale(self) -> float:
        return select_scale(self.estimate.prolonged_solution)

    @property
    def is_real(self) -> bool:
        return not np.iscomplexobj(self.estimate.prolonged_solution)

    @property
    def is_gaussian(self) -> bool:
        inputs = self.state.prior.inputs
        return not (inputs and inputs.bounded_names)

    @property
    def fitted(self) -> Mapping[str, float | tuple[float, ...]]:
        return self.state.fitted

    def add_observations(self, observations: Observations, rows: sp.csr_matrix) -> SeriesInference:
        if self.scale != 1:
            raise EstimationError(
                f"The solution is of size {self.scale:.0e}, whose square is outside the range that "
                "conditioning needs. Choose units in which it is nearer to 1."
            )
        return self.from_state(self.state.add_observations(observations, rows))

    def correct_mean(self) -> SeriesInference:
        return self.from_state(self.state.transfer_observations(self.state.prior.build_corrected()))

    def compute_log_likelihood(self) -> float:
        if not (self.conditioned and self.state.observations):
            return 0.0
        return self.conditioned.update.compute_log_likelihood(self.state.constraint_count)

    def compute_leave_one_out(self) -> np.ndarray:
        if not (self.conditioned and self.state.observations):
            return np.empty(0)
        return self.conditioned.update.leave_one_out[self.state.constraint_count :].copy()

    def split_variance(self, rows: sp.csr_matrix) -> dict[str, np.ndarray]:
        return self._get_joint().split_variance(rows)

    def compute_energy_errors(self) -> np.ndarray:
        operator, sketch = self.estimate.operator, self.distribution.sketch / self.scale
        if operator is None:
            raise EstimationError("This problem has no operator to define an energy. Use 'H1'.")
        if (lift := self.state.prior.lift) is not None:
            sketch = lift @ sketch
        columns = self._prior.parts[MESH].select_modes(ESTIMATE)
        energies = operator.compute_energies(sketch[:, columns], np.delete(sketch, columns, axis=1))
        return self.scale * np.sqrt(energies)

    def compute_functional(
        self, rows: sp.csr_matrix, view: View, form: Form
    ) -> tuple[float, float]:
        rows = rows / self.scale
        reduce_sum = self.fields.solution.space.partition.reduce_sum
        mean = reduce_sum(self.distribution.compute_mean(rows)[0])
        variance = self.distribution.compute_covariance(rows).item()
        variance += estimate_unresolved_std(self.estimate, rows) ** 2
        if np.iscomplexobj(mean):
            raise ValueError("A complex quantity has no normal distribution. Use sample().")
        if self.fem_solution is not None and view == View() and not isinstance(form, dict):
            # The form's own quadrature error is correlated with the estimated error.
            error = self._prior.parts[MESH]
            estimate = reduce_sum((rows @ error.modes[:, error.select_modes(ESTIMATE, MESH)]).sum())
            weights = assemble_weights(self.fields.solution.basis, form)
            enriched_mean, mean = mean, reduce_sum(weights @ self.fem_solution) / self.scale
            variance += (estimate + enriched_mean - mean) ** 2 - estimate**2
        return self.scale * mean, self.scale * np.sqrt(max(variance, 0))

    @property
    def _prior(self) -> Joint:
        return self.state.prior.distribution

    def _get_joint(self) -> Joint | Conditioned:
        if (names := list(self.state.unknown_scales)) and not self.state.observations:
            raise ValueError(
                f"The scale of {names} is left to be fitted. Condition first, or give it."
            )
        return self.conditioned or self._prior
