"""The interpolation error of a kernel's process at sample points."""

from dataclasses import dataclass

import numpy as np

from ...fem.space import Space
from ...gp.kernels import Kernel
from ...linalg.precision import EPS

_TINY = 1e-300  # keeps a vanishing variance positive


@dataclass(frozen=True, eq=False)
class Stencils:
    """Interpolation errors w - I_h w, as `weights` (m, n) on values at `points` (dim, m, n)."""

    points: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_points(cls, space: Space, cells: np.ndarray, X: np.ndarray) -> Stencils:
        x = space.geometry[cells].map_paired_points(X)[:, None]
        points = np.concatenate([x, space.points[:, space.cells[:, cells]]], axis=1)
        return cls(points, np.vstack([np.ones(len(cells)), -space.shapes.evaluate_values(X)]))

    def compute_variances(self, kernel: Kernel) -> tuple[np.ndarray, np.ndarray]:
        """Of the errors, and of w itself, (n,) each."""
        gram = kernel.prepare_covariance(self.points[:, :, None], self.points[:, None])((), ())
        errors = np.einsum("in,ijn,jn->n", self.weights, gram, self.weights)
        return np.maximum(errors, EPS * gram[0, 0] + _TINY), gram[0, 0] + _TINY


def scatter_points(space: Space, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Points (cells, X) at random positions, cycling through the shuffled cells."""
    rng, corners = np.random.default_rng(0), space.mesh.refdom.p
    cells = np.resize(rng.permutation(space.mesh.nelements), count)
    if corners.shape[1] > len(corners) + 1:
        return cells, rng.random((len(corners), count))
    return cells, corners @ rng.dirichlet(np.ones(corners.shape[1]), count).T
