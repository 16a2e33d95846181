"""A random function on a mesh."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .fem.field import Field
from .gp.distribution import Distribution
from .gp.gaussian import factorize_covariance
from .linalg.chunks import split_into_chunks


@dataclass(frozen=True, eq=False)
class RandomField:
    """A `field` whose vector of coefficients has this `distribution`.

    Squares are taken in units of `scale`, a power of two, so that they neither overflow nor
    underflow.
    """

    field: Field
    distribution: Distribution
    scale: float = 1.0

    def compute_std(self, rows: sp.csr_matrix) -> np.ndarray:
        """The standard deviation of each of the `rows`, (n,)."""
        rows = rows if self.scale == 1 else rows / self.scale
        return self.scale * np.sqrt(self.distribution.compute_variance(rows))

    def draw_from_covariance(
        self, rows: sp.csr_matrix, size: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Samples, (size, n), of a few real Gaussian `rows`, through their dense covariance."""
        cov = self.distribution.compute_covariance(rows if self.scale == 1 else rows / self.scale)
        stds = np.sqrt(cov.diagonal().clip(0))
        units = np.where(stds > 0, stds, 1)  # rows may differ in size by many orders of magnitude
        root = self.scale * stds[:, None] * factorize_covariance(cov / units / units[:, None])
        samples = np.empty((size, len(root)))
        for chunk in split_into_chunks(size, len(root)):
            samples[chunk] = rng.standard_normal(samples[chunk].shape) @ root.T
        samples += self.distribution.compute_mean(rows)
        return samples

    def compute_cell_errors(self, derivative: bool = False) -> np.ndarray:
        """√E∫|e|², or √E∫|∇e|², on each of the user's cells; e is the deviation from the mean."""
        sketch = self.distribution.sketch
        sketch = sketch if self.scale == 1 else sketch / self.scale
        return self.scale * np.sqrt(self.field.compute_squared_norms(sketch, derivative))
