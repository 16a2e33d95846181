"""A square root of a kernel matrix, in time and memory linear in the number of points.

Up to 2,000 points it is a pivoted Cholesky factor, and exact. Further points come in ever finer
levels, each conditioned on its nearest neighbours in the levels before (Vecchia's approximation).
"""

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from scipy.spatial import cKDTree

from ..gp.gaussian import hash_points
from ..gp.kernels import Kernel
from ..linalg.chunks import split_into_chunks
from ..linalg.scatter import stack_tiles
from ..linalg.threads import get_thread_count, map_in_threads

_MAX_DENSE_POINTS = 2000  # an exact factor takes under a second
_ROTATED_COLUMNS = 256  # leading columns that are rotated onto approximate eigenvectors
_MAX_EXACT_NEIGHBOUR_POINTS = 20_000  # further points share their nearest point's neighbours
_NEGLIGIBLE_VARIANCE = 1e-5  # the conditional fraction of the variance that needs no finer level
_COVARIANCE_RTOL = 0.15  # in the columns of the covariance that are checked
_TIE_BREAK = 1e-3  # relative; orders the pivots of a symmetric mesh, which rounding would otherwise
_JITTER = 1e-9  # relative, on the diagonal of a neighbourhood's covariance


def build_kernel_root(kernel: Kernel, points: np.ndarray) -> LinearOperator:
    """L, (q, m), with L Lᵀ the kernel's matrix at `points` (dim, q). Large scales come first."""
    count = points.shape[1]
    if count <= _MAX_DENSE_POINTS:
        return aslinearoperator(_factorize_dense(kernel, points))
    order, width = np.empty(0, int), np.ptp(points, axis=1).max() / 4
    while len(order) + len(new := _select_level(points, order, width)) <= _MAX_DENSE_POINTS:
        order, width = np.concatenate([order, new]), width / 2**0.5
    top, steps = _factorize_dense(kernel, points[:, order]), []
    variance, rng = (top**2).sum(axis=1).mean(), np.random.default_rng(0)
    while len(order) < count:
        # Points of one batch are independent given the earlier ones, so batches should be sparse.
        batches = 1 + (
            min(24 * len(new) // len(order), 40)
            if len(order) + len(new) < _MAX_EXACT_NEIGHBOUR_POINTS
            else 0
        )
        for batch in filter(len, np.array_split(rng.permutation(new), batches)):
            steps.append(_regress_on_neighbours(kernel, points[:, order], points[:, batch]))
            order = np.concatenate([order, batch])
        is_converged = len(new) and np.mean(steps[-1][1] ** 2) < _NEGLIGIBLE_VARIANCE * variance
        width = 0.0 if is_converged else width / 2**0.5
        new = _select_level(points, order, width)
    L = _build_operator(top, steps, order)
    probes = rng.choice(count, 3)
    units = np.zeros((count, 3))
    units[probes, range(3)] = 1
    columns = kernel(points, points[:, probes])
    error = np.linalg.norm(L @ L.rmatmat(units) - columns) / np.linalg.norm(columns)
    if error > _COVARIANCE_RTOL:
        raise ValueError(
            f"On {count:,} nodes, {kernel} can be represented only to {error:.0%}. Use a Matern "
            "kernel with a smaller nu or a longer lengthscale, or a Parametric one."
        )
    return L


def hash_positions(points: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each of `points` (dim, q), whatever their order."""
    lower = points.min(axis=1)
    return hash_points(points, lower, points.max(axis=1) + (points.shape[1] == 1)) / 2.0**64


def _factorize_dense(kernel: Kernel, points: np.ndarray) -> np.ndarray:
    """A pivoted Cholesky factor, rotated so that its first columns are nearly eigenvectors."""
    matrix, scales = kernel(points), 1 + _TIE_BREAK * hash_positions(points)[:, None]
    factor, pivots, rank, _ = lapack.dpstrf(scales * matrix * scales.T, lower=True)
    L = np.tril(factor[:, : max(rank, 1)])[np.argsort(pivots)] / scales
    return L @ np.linalg.qr(L.T @ (matrix @ L[:, :_ROTATED_COLUMNS]), mode="complete")[0]


def _select_level(points: np.ndarray, selected: np.ndarray, width: float) -> np.ndarray:
    """A point for each box of this `width` that has none `selected`; with no width, all others."""
    free = np.ones(points.shape[1], bool)
    free[selected] = False
    if width <= 1e-5 * np.ptp(points, axis=1).max():
        return np.flatnonzero(free)
    scaled = (points - points.min(axis=1, keepdims=True)) / width
    boxes = np.rint(scaled)
    keys = (1 << 20 * np.arange(len(points))) @ boxes.astype(np.int64)
    # The points nearest to their boxes' centres are evenly spaced.
    rank = np.where(free, ((scaled - boxes) ** 2).sum(axis=0), -1)
    near = np.flatnonzero(rank <= np.quantile(rank, min(1, 40 * (len(selected) + 99) / len(rank))))
    near = near[np.argsort(rank[near], kind="stable")]
    chosen = near[np.unique(keys[near], return_index=True)[1]]
    return chosen[free[chosen]]


def _regress_on_neighbours(
    kernel: Kernel, old: np.ndarray, new: np.ndarray
) -> tuple[sp.csr_matrix, np.ndarray]:
    """The `new` values' weights on the `old` ones, and the standard deviations that remain."""
    tree, k = cKDTree(old.T), min(2 * len(old) ** 2 + 8, old.shape[1])
    centres, owners = new.T, np.arange(new.shape[1])
    if (
        old.shape[1] + new.shape[1] > _MAX_EXACT_NEIGHBOUR_POINTS
    ):  # share the nearest old point's neighbours and inverse
        nearest, owners = np.unique(
            tree.query(new.T, workers=get_thread_count())[1], return_inverse=True
        )
        centres = old.T[nearest]
    neighbours = tree.query(centres, k, workers=get_thread_count())[1].reshape(len(centres), k)

    def invert_factors(tile: slice) -> np.ndarray:
        x = old[:, neighbours[tile]]
        gram = kernel.prepare_covariance(x[..., None], x[:, :, None])((), ())
        gram = gram * (1 + _JITTER * np.eye(k)) + 1e-300 * np.eye(k)
        return np.linalg.inv(np.linalg.cholesky(gram))

    def regress_chunk(chunk: slice) -> None:
        x, W = new[:, chunk], inverses[owners[chunk]]
        cross = kernel.prepare_covariance(x[..., None], old[:, neighbours[owners[chunk]]])((), ())
        whitened = np.einsum("nij,nj->ni", W, cross)
        weights[chunk] = np.einsum("nij,ni->nj", W, whitened)
        variances[chunk] = kernel.prepare_covariance(x, x)((), ()) - (whitened**2).sum(axis=1)

    inverses = stack_tiles(len(centres), 40 * k * k, invert_factors)
    weights, variances = np.empty((len(owners), k)), np.empty(len(owners))
    map_in_threads(regress_chunk, split_into_chunks(len(owners), 4 * k * k))
    entries = weights.ravel(), neighbours[owners].ravel(), k * np.arange(len(owners) + 1)
    return sp.csr_matrix(entries, (len(owners), old.shape[1])), np.sqrt(variances.clip(0))


def _build_operator(top: np.ndarray, steps: list, order: np.ndarray) -> LinearOperator:
    """Draw the top level, and then each finer one."""
    (first, rank), indices = top.shape, np.argsort(order)
    stds = np.concatenate([std for _, std in steps])[:, None]

    def apply_forward(xi: np.ndarray) -> np.ndarray:
        xi = xi.reshape(len(xi), -1)
        out = np.concatenate([top @ xi[:rank], stds * xi[rank:]])
        for weights, _ in steps:
            count, start = weights.shape
            out[start : start + count] += weights @ out[:start]
        return out[indices]

    def apply_adjoint(values: np.ndarray) -> np.ndarray:
        out = values.reshape(len(values), -1)[order]
        for weights, _ in reversed(steps):
            count, start = weights.shape
            out[:start] += weights.T @ out[start : start + count]
        return np.concatenate([top.T @ out[:first], stds * out[first:]])

    shape = len(order), rank + len(stds)
    return LinearOperator(shape, apply_forward, apply_adjoint, apply_forward, float, apply_adjoint)
