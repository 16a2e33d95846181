"""The interface between the `Posterior` facade and each kind of prior."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from ..conditioning.observations import Observations
from ..estimators.base import ErrorEstimate
from ..fem.types import Form
from ..fem.views import FieldSet, View
from ..gp.distribution import Distribution
from ..gp.kernels import Kernel


class Inference(Protocol):
    """An immutable distribution of the solution and its inputs.

    Attributes
    ----------
    fields, distribution
        The maps from a vector of coefficients to values, and that vector's distribution.
    fem_solution
        The mean at the user's DOFs, (N,), while that is the finite-element solution.
    estimate
        The error estimate behind a series prior.
    kernel
        The kernel of a kernel prior.
    scale
        See `RandomField`.
    is_real, is_gaussian
        False for a complex problem, and for one with a uniform input.
    fitted
        The hyperparameters that were fitted to the observations.
    """

    @property
    def fields(self) -> FieldSet: ...
    @property
    def distribution(self) -> Distribution: ...
    @property
    def fem_solution(self) -> np.ndarray | None: ...
    @property
    def estimate(self) -> ErrorEstimate | None: ...
    @property
    def kernel(self) -> Kernel | None: ...
    @property
    def scale(self) -> float: ...
    @property
    def is_real(self) -> bool: ...
    @property
    def is_gaussian(self) -> bool: ...
    @property
    def fitted(self) -> Mapping[str, float | tuple[float, ...]]: ...

    def add_observations(self, observations: Observations, rows: sp.csr_matrix) -> Inference:
        """Condition on `observations`, whose `rows` on the `fields` are given."""

    def correct_mean(self) -> Inference:
        """Drop the recovery constraint (Proposition 3), and keep the observations."""

    def compute_log_likelihood(self) -> float:
        """The log density of all observations, given the discrete equations."""

    def compute_leave_one_out(self) -> np.ndarray:
        """The standardised error of predicting each observation from the others, (n,)."""

    def split_variance(self, rows: sp.csr_matrix) -> dict[str, np.ndarray]:
        """The variance of each row, by its source."""

    def compute_energy_errors(self) -> np.ndarray:
        """The root of the expected squared energy norm of the error on each cell, (cells,)."""

    def compute_functional(
        self, rows: sp.csr_matrix, view: View, form: Form
    ) -> tuple[float, float]:
        """The mean and the standard deviation of a `form`, whose one row is `rows`."""
