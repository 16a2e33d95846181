"""The interface of every random vector that a posterior is made of."""

from typing import Any, Protocol

import numpy as np


class Distribution[Rows](Protocol):
    """A random vector z, queried through `rows`: n linear functionals of it."""

    @property
    def sketch(self) -> Any:
        """Z, (len(z), k), with Z Zᴴ equal to the covariance on average: for marginals only.

        A process that has no coefficients returns itself, for its field to integrate.
        """

    def compute_mean(self, rows: Rows) -> np.ndarray:
        """The mean, (n,)."""

    def compute_variance(self, rows: Rows) -> np.ndarray:
        """The marginal variances, (n,). They may be randomised estimates."""

    def compute_covariance(self, rows: Rows) -> np.ndarray:
        """The exact covariance, (n, n)."""

    def draw_samples(self, rows: Rows, size: int, rng: np.random.Generator) -> np.ndarray:
        """Joint samples, (size, n)."""
