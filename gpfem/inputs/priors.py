"""An input's prior as a square root on its numbers, and its image under the solve."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from scipy.spatial import cKDTree

from ..gp.functions import evaluate_function
from ..gp.gaussian import Gaussian, factorize_covariance
from ..gp.kernels import Kernel, Parametric
from ..linalg.chunks import CHUNK_SIZE, split_into_chunks
from ..linalg.precision import TINY
from ..linalg.threads import map_in_threads
from .kernel_root import build_kernel_root, hash_positions
from .kinds import Amplitudes, Distributed, Input

_LEADING_COLUMNS, _PROBE_COUNT = 208, 16  # of a sketch: exact ones, and random sums of the others
_PILOT_CENTRES = 12  # kernel functions in a pilot sample; enough to show its length scale
_PILOT_RIDGE = 1e-3  # of the largest eigenvalue; bounds the weights of those functions
_CHECK_POINTS = 500  # nodes at which the resolution of a kernel is checked
_MAX_UNRESOLVED_VARIANCE = 0.15  # the fraction that interpolation between nodes may lose


@dataclass(frozen=True, eq=False)
class UniformSeries(Gaussian):
    """The same moments, but the modes' coefficients are uniform."""

    def draw_samples(self, rows: sp.csr_matrix, size: int, rng: np.random.Generator) -> np.ndarray:
        draws = rng.uniform(-np.sqrt(3), np.sqrt(3), (size, self.modes.shape[1]))
        return draws @ (rows @ self.modes).T + rows @ self.mean


@dataclass(frozen=True, eq=False)
class SpectralGaussian(Gaussian):
    """A Gaussian whose noise has its large scales first. Its sketch holds those exactly."""

    @cached_property
    def sketch(self) -> np.ndarray:
        return _compute_columns(self.noise, _LEADING_COLUMNS, _PROBE_COUNT)


def build_covariance_root(name: str, input: Input, points: np.ndarray) -> LinearOperator:
    """L, (q, m), with L Lᵀ the covariance of an input's amplitudes or values at `points`."""
    if isinstance(input, Amplitudes):
        return aslinearoperator(factorize_covariance(np.asarray(input.cov)))
    assert isinstance(input, Distributed)
    if isinstance(input.kernel, Parametric):
        features = np.atleast_2d(evaluate_function(input.kernel.features, points)).T
        input.kernel(points[:, :1])  # checks that Σ suits the features
        sigma = np.asarray(input.kernel.covariance)
        return aslinearoperator(
            features @ factorize_covariance(sigma) if sigma.ndim > 1 else features * sigma**0.5
        )
    _check_resolved(name, input.kernel, points)
    return build_kernel_root(input.kernel, points)


def compute_total_variance(input: Input, points: np.ndarray) -> float:
    """The trace of that covariance."""
    if isinstance(input, Amplitudes):
        return np.trace(np.asarray(input.cov))
    assert isinstance(input, Distributed)
    return input.kernel.prepare_covariance(points, points)((), ()).sum()


def propagate_input(
    input: Input, response: LinearOperator, L: LinearOperator, mean: np.ndarray
) -> Gaussian:
    """``mean + response @ L @ ξ``."""
    bounded = getattr(input, "bounded", False)
    if not bounded and L.shape[1] > max(_LEADING_COLUMNS + _PROBE_COUNT, CHUNK_SIZE // len(mean)):
        return SpectralGaussian(mean, np.empty((len(mean), 0)), response @ L)
    no_noise = aslinearoperator(sp.csr_matrix((len(mean), 1)))
    return (UniformSeries if bounded else Gaussian)(
        mean, _compute_columns(response @ L, L.shape[1]), no_noise
    )


def _compute_columns(operator: LinearOperator, count: int, probes: int = 0) -> np.ndarray:
    """The first `count` columns, and then random sums of the others."""
    (size, m), rng = operator.shape, np.random.default_rng(0)
    out = np.empty((size, count + probes))
    signs = 2 * rng.integers(0, 2, (m, probes), np.int8) - 1
    signs[:count] = 0

    def compute_chunk(chunk: slice) -> None:
        out[:, chunk] = operator.matmat(np.eye(m, chunk.stop - chunk.start, -chunk.start))

    def sum_chunk(chunk: slice) -> None:
        out[:, count:][:, chunk] = operator.matmat(signs[:, chunk] / probes**0.5)

    map_in_threads(compute_chunk, split_into_chunks(count, size // 2))
    map_in_threads(sum_chunk, split_into_chunks(probes, size // 2))
    return out


def fold_covariance_roots(
    roots: Mapping[str, LinearOperator], count: int
) -> list[dict[str, np.ndarray]]:
    """At most `count` values of the inputs, whose outer products sum to their covariance.

    That is exact for so few columns. Further columns are dealt out in turn, with random signs, so
    the leading ones never share a sample (a CountSketch).
    """
    ranks = np.concatenate([np.zeros(0, int), *(np.arange(L.shape[1]) for L in roots.values())])
    turns, start = np.argsort(np.argsort(ranks, kind="stable")), 0
    signs = np.random.default_rng(1).choice([-1.0, 1.0], len(turns))[turns]
    samples: list[dict[str, np.ndarray]] = [{} for _ in range(min(count, len(turns)))]
    for name, L in roots.items():
        part = slice(start, start := start + L.shape[1])
        for index, sample in enumerate(samples):
            sample[name] = L @ (signs[part] * (turns[part] % count == index))
    return samples


def draw_pilot_sample(input: Input, points: np.ndarray, rng: np.random.Generator) -> Callable:
    """An approximate sample, as a function of the points of any mesh.

    It uses symmetric square roots, which do not depend on the signs of eigenvectors.
    """
    if isinstance(input, Amplitudes):
        variances, axes = np.linalg.eigh(np.asarray(input.cov))
        signs = rng.choice([-1.0, 1.0], len(input.loads))
        amplitudes = axes @ (np.sqrt(variances.clip(0)) * (signs @ axes))
        return lambda _: amplitudes
    assert isinstance(input, Distributed)
    centres = points[:, np.argsort(hash_positions(points))[:_PILOT_CENTRES]]
    variances, axes = np.linalg.eigh(input.kernel(centres))
    stds = np.sqrt(variances + _PILOT_RIDGE * variances[-1] + TINY)
    weights = axes @ (rng.standard_normal(len(axes)) @ axes / stds)
    return lambda x: np.concatenate(
        [
            weights @ input.kernel(centres, x[:, chunk])
            for chunk in split_into_chunks(x.shape[1], 1000)
        ]
    )


def _check_resolved(name: str, kernel: Kernel, points: np.ndarray) -> None:
    """Refuse a kernel whose samples the nodes cannot interpolate."""
    if points.shape[1] <= 2:  # the ends of a line
        return
    x = points[:, :: points.shape[1] // _CHECK_POINTS + 1]
    tree = cKDTree(points.T, balanced_tree=False, compact_nodes=False)
    y = points[:, tree.query(x.T, [len(points) + 1])[1].ravel().clip(max=points.shape[1] - 1)]
    triples, signs = np.stack([x, (x + y) / 2, y], axis=1), np.array([0.5, -1, 0.5])
    cov = kernel.prepare_covariance(triples[:, :, None], triples[:, None])((), ())
    unresolved = np.einsum("i,ijn,j", signs, cov, signs).sum() / cov[1, 1].sum()
    if unresolved > _MAX_UNRESOLVED_VARIANCE:
        raise ValueError(
            f"The mesh is too coarse for input {name!r}: {min(unresolved, 1):.0%} of its "
            "variance lies between the nodes. Refine the mesh, or use a longer lengthscale or a "
            "smoother kernel."
        )
