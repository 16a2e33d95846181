"""A Gaussian vector whose covariance is never formed."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from ..linalg.chunks import CHUNK_SIZE, split_into_chunks
from ..linalg.scatter import join_tiles, stack_tiles

ESTIMATE = "estimate"  # the kind of a mode that is a signed estimate of an error
ALTERNATIVE = "alternative"  # and of the signed error under another reading of the data
MESH = "mesh"  # the source of the discretisation error in space

_PROBE_COUNTS = 16, 256  # the least, for an 18% error of the noise's std; and the most, where cheap
_WORD_STRIDE = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio


class ModeLabel(NamedTuple):
    """The kind of a mode and the source of its error; see `estimators.base.ErrorMode`."""

    kind: str
    source: str


def compute_squared_norms(values: np.ndarray) -> np.ndarray:
    """The squared length of each row."""
    return np.einsum("ij,ij->i", values, values.conj()).real


def _hash_integers(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64 (Steele, Lea and Flood, 2014), on an array of uint64."""
    x = x + _WORD_STRIDE
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


def hash_points(points: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """An integer for each of `points` (dim, n) that depends on neither rounding nor their order.

    `lower` and `upper`, (dim,), are the corners of their bounding box.
    """
    # An irrational number, so that no grid point lies at a jump of the result.
    scale = np.pi * 1e9 / (upper - lower).max()

    def hash_tile(tile: slice) -> np.ndarray:
        seeds = np.uint64(0)
        for x in points[:, tile] - lower[:, None]:
            seeds = _hash_integers(seeds + (x * scale + 0.5).astype(np.int64).view("u8"))
        return seeds

    return join_tiles(points.shape[1], 1, hash_tile)


def factorize_covariance(cov: np.ndarray) -> np.ndarray:
    """L with L Lᵀ = `cov`, which may be singular or, by rounding, slightly indefinite."""
    variances, axes = np.linalg.eigh(cov)
    return axes * np.sqrt(variances.clip(0))


@dataclass(frozen=True, eq=False)
class Gaussian:
    """The vector ``mean + modes @ ξ + noise @ ξ'``, with real standard normal ξ and ξ'.

    Attributes
    ----------
    mean
        Shape (n,).
    modes
        Shape (n, k): the low-rank component.
    noise
        Shape (n, m): an operator with any number of columns, which can be applied and transposed.
    labels
        One for each mode, if they are errors.
    """

    mean: np.ndarray
    modes: np.ndarray
    noise: LinearOperator
    labels: tuple[ModeLabel, ...] = field(default=(), kw_only=True)

    def select_modes(self, kind: str | None = None, source: str | None = None) -> np.ndarray:
        """The column indices, in `modes` and in `sketch`, of this `kind` and from this `source`."""
        return np.flatnonzero(
            [kind in (None, label.kind) and source in (None, label.source) for label in self.labels]
        )

    def drop_modes(self) -> Gaussian:
        """The same mean and noise, without the low-rank component."""
        return Gaussian(self.mean, self.modes[:, :0], self.noise)

    def mapped(self, operator: LinearOperator | np.ndarray | sp.spmatrix) -> Gaussian:
        """The image under a linear map."""
        vectors = np.column_stack([self.mean, self.modes])
        empty = not (self.modes.size or self.mean.any())
        image = np.zeros((operator.shape[0], 1)) if empty else operator @ vectors
        noise = aslinearoperator(operator) @ self.noise
        return Gaussian(image[:, 0], image[:, 1:], noise, labels=self.labels)

    def centred(self) -> Gaussian:
        """The same covariance around zero."""
        return replace(self, mean=np.zeros_like(self.mean))

    def __add__(self, other: Gaussian) -> Gaussian:
        """The sum of two independent vectors."""
        m, total = self.noise.shape[1], self.noise.shape[1] + other.noise.shape[1]
        first = self.noise @ aslinearoperator(sp.eye(m, total))
        second = other.noise @ aslinearoperator(sp.eye(total - m, total, k=m))
        modes = np.hstack([self.modes, other.modes])
        return Gaussian(self.mean + other.mean, modes, first + second)

    @cached_property
    def sketch(self) -> np.ndarray:
        """Z, (n, k), with Z Zᴴ equal to the covariance on average: for marginal variances only.

        The modes are exact. The noise is applied to fixed random signs, more of them where
        they are cheap.
        """
        (signs, size), k = self.probes, self.modes.shape[1]
        m, count = signs.shape
        out = np.empty((len(self.mean), k + count), np.result_type(self.modes, self.noise.dtype))
        out[:, :k] = self.modes
        for chunk in split_into_chunks(count, min(m, max(m // 4, CHUNK_SIZE // 8))):
            out[:, k:][:, chunk] = self.noise.matmat(size * signs[:, chunk])
        return out

    @property
    def probes(self) -> tuple[np.ndarray, float]:
        """Small integers S, (m, count), and a size s, with s² S Sᵀ the identity on average."""
        m = self._count_noise_columns()
        count = int(np.clip(CHUNK_SIZE // (4 * m), *_PROBE_COUNTS))
        if m <= count:
            return np.eye(m, dtype=np.int8)[self._get_noise_indices()], 1.0
        seeds, offsets = self._get_probe_seeds(), np.arange(-(-count // 64), dtype="u8")

        def draw_signs(tile: slice) -> np.ndarray:
            words = _hash_integers(seeds[tile, None] + _WORD_STRIDE * offsets).astype("<u8")
            return 2 * np.unpackbits(words.view(np.uint8), axis=1, count=count).view(np.int8) - 1

        signs = stack_tiles(len(seeds), len(offsets), draw_signs)
        return signs, count**-0.5

    def _count_noise_columns(self) -> int:
        """On all ranks, if the vector is distributed."""
        return self.noise.shape[1]

    def _get_noise_indices(self) -> np.ndarray | slice:
        """The indices, among those, of this rank's columns."""
        return slice(None)

    def _get_probe_seeds(self) -> np.ndarray:
        """A distinct integer for each column of `noise`, which determines its signs."""
        return np.arange(self.noise.shape[1], dtype="u8")

    def compute_mean(self, rows: sp.csr_matrix) -> np.ndarray:
        """The mean of ``rows @ self``."""
        return rows @ self.mean

    def compute_variance(self, rows: sp.csr_matrix) -> np.ndarray:
        """The variance of each of ``rows @ self``, from the sketch."""
        sketch = np.ascontiguousarray(self.sketch)
        return stack_tiles(
            rows.shape[0],
            sketch.shape[1] // 4,
            lambda part: compute_squared_norms(rows[part] @ sketch),
        )

    def compute_covariance(self, rows: sp.csr_matrix) -> np.ndarray:
        """The exact covariance of ``rows @ self``: an adjoint and a forward product a row."""
        modes = rows @ self.modes
        out = (modes @ modes.conj().T).astype(np.result_type(modes, self.noise.dtype))
        for part in split_into_chunks(len(out), len(self.mean)):
            adjoint = self.noise.rmatmat(rows[part].conj().T.toarray())
            out[:, part] += rows @ self.noise.matmat(adjoint)
        return (out + out.conj().T) / 2

    def draw_samples(self, rows: sp.csr_matrix, size: int, rng: np.random.Generator) -> np.ndarray:
        """Exact draws of ``rows @ self``, (size, len(rows))."""
        k, m = self.modes.shape[1], self.noise.shape[1]
        out = np.empty((size, rows.shape[0]), np.result_type(self.mean, self.modes))
        for part in split_into_chunks(size, k + m):
            xi = rng.standard_normal((part.stop - part.start, k + m)).T
            out[part] = (rows @ (self.modes @ xi[:k] + self.noise.matmat(xi[k:]))).T
        return out + rows @ self.mean
