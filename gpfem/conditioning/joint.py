"""A concatenation of independent Gaussians, and its covariance with sensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.linalg import block_diag

from ..gp.conditioning import require_memory
from ..gp.gaussian import MESH, Gaussian, compute_squared_norms
from ..linalg.chunks import CHUNK_SIZE, MAX_ARRAY_SIZE, split_into_chunks
from ..linalg.threads import map_in_threads

_MAX_EXACT_SIZE = 4 * CHUNK_SIZE  # numbers; larger sketches and covariances are approximated
_MIN_SKETCH_COLUMNS = 32  # gives each standard deviation to 12%
_NEGLIGIBLE_VARIANCE = 0.05  # of the mesh error over the noise, summed over all sensors


@dataclass(frozen=True, eq=False)
class Joint:
    """A `Distribution` made of independent `parts`. The first, "mesh", is the numerical error."""

    parts: dict[str, Gaussian]

    @cached_property
    def mean(self) -> np.ndarray:
        return np.concatenate([part.mean for part in self.parts.values()])

    @cached_property
    def sketch(self) -> np.ndarray:
        """One sketch for all parts; where it is large, random sums of its columns."""
        sketches = [part.sketch for part in self.parts.values()]
        ends = np.cumsum([Z.shape[1] for Z in sketches])
        blocks = np.split(build_mixing_matrix(ends[-1], len(self.mean)), ends[:-1])
        return np.vstack([Z @ block for Z, block in zip(sketches, blocks, strict=True)])

    @property
    def error_sources(self) -> dict[str, np.ndarray]:
        """The modes of the numerical error, by their source, that are not due to the mesh."""
        error = self.parts[MESH]
        names = dict.fromkeys(label.source for label in error.labels if label.source != MESH)
        return {name: error.select_modes(source=name) for name in names}

    def split_rows(self, rows: sp.csr_matrix) -> dict[str, sp.csr_matrix]:
        """The columns of `rows` that belong to each part."""
        ends = np.cumsum([len(part.mean) for part in self.parts.values()])
        bounds = zip(self.parts.items(), ends, strict=True)
        return {name: rows[:, end - len(part.mean) : end] for (name, part), end in bounds}

    def split_variance(self, rows: sp.csr_matrix) -> dict[str, np.ndarray]:
        """The variance of each row, by its source."""
        blocks = self.split_rows(rows)
        variances = {name: self.parts[name].compute_variance(blocks[name]) for name in blocks}
        for name, columns in self.error_sources.items():
            modes = self.parts[MESH].modes[:, columns]
            variances[name] = compute_squared_norms(blocks[MESH] @ modes)
            variances[MESH] = (variances[MESH] - variances[name]).clip(0)
        return variances

    def compute_mean(self, rows: sp.csr_matrix) -> np.ndarray:
        return rows @ self.mean

    def compute_variance(self, rows: sp.csr_matrix) -> np.ndarray:
        return np.sum(list(self.split_variance(rows).values()), axis=0)

    def compute_covariance(self, rows: sp.csr_matrix) -> np.ndarray:
        blocks = self.split_rows(rows).items()
        terms = (self.parts[name].compute_covariance(block) for name, block in blocks if block.nnz)
        return sum(terms, np.zeros((rows.shape[0],) * 2))

    def draw_samples(self, rows: sp.csr_matrix, size: int, rng: np.random.Generator) -> np.ndarray:
        blocks = self.split_rows(rows).items()
        return np.sum([self.parts[n].draw_samples(block, size, rng) for n, block in blocks], axis=0)


def build_mixing_matrix(column_count: int, row_count: int) -> np.ndarray:
    """The identity, or random signs that keep a sketch of this shape within memory."""
    count = max(_MIN_SKETCH_COLUMNS, _MAX_EXACT_SIZE // row_count)
    if column_count <= count:
        return np.eye(column_count)
    return np.random.default_rng(1).choice([-1.0, 1.0], (column_count, count)) / np.sqrt(count)


@dataclass(frozen=True, eq=False)
class CrossCovariance:
    """The `rows` of n sensors, and by name each part's exact covariance with them, (len(part), n).

    A part is absent if its covariance is zero, or negligible beside the sensors' noise.
    """

    rows: sp.csr_matrix
    parts: dict[str, np.ndarray]

    @classmethod
    def from_rows(
        cls, prior: Joint, rows: sp.csr_matrix, noise: np.ndarray | None
    ) -> CrossCovariance:
        """Compute it, with an adjoint and a forward product for each sensor."""
        require_memory(rows.shape[0])
        covariances = {}
        for name, block in prior.split_rows(rows).items():
            part = prior.parts[name]
            size = len(part.mean) * block.shape[0]
            is_large_mesh_error = name == MESH and size > _MAX_EXACT_SIZE
            if not block.nnz or (is_large_mesh_error and _is_negligible(part, block, noise)):
                continue
            if size > MAX_ARRAY_SIZE:
                raise MemoryError(
                    f"{block.shape[0]:,} sensors on this mesh would take {8e-9 * size:,.0f} GB; "
                    "the limit is 4. Average neighbouring sensors, or use a coarser mesh."
                )
            covariances[name] = _compute_cross_covariance(part, block)
        return cls(rows, covariances)


def _compute_cross_covariance(part: Gaussian, rows: sp.csr_matrix) -> np.ndarray:
    """The covariance of `part` with ``rows @ part``, (n, len(rows))."""
    cross = part.modes @ (rows @ part.modes).conj().T
    cross = cross.astype(np.result_type(cross, part.noise.dtype), copy=False)

    def add_noise_term(chunk: slice) -> None:
        cross[:, chunk] += part.noise.matmat(part.noise.rmatmat(rows[chunk].conj().T.toarray()))

    map_in_threads(add_noise_term, split_into_chunks(rows.shape[0], len(part.mean) // 2))
    return cross


def compute_cross_covariances(
    prior: Joint, sensors: Sequence[CrossCovariance], rows: sp.csr_matrix
) -> dict[str, np.ndarray]:
    """Through each part, the covariance of `rows` with all `sensors`, (len(rows), n)."""
    return {
        name: np.hstack(
            [
                block @ group.parts[name]
                if name in group.parts
                else np.zeros((block.shape[0], group.rows.shape[0]))
                for group in sensors
            ]
        )
        for name, block in prior.split_rows(rows).items()
    }


def join_noise_covariances(noises: list[np.ndarray]) -> np.ndarray:
    """One block-diagonal covariance from variances (n,) and covariances (n, n)."""
    return block_diag(*(np.diag(noise) if noise.ndim == 1 else noise for noise in noises))


def _is_negligible(part: Gaussian, rows: sp.csr_matrix, noise: np.ndarray | None) -> bool:
    if noise is None or noise.ndim > 1 or not noise.all():
        return False
    return bool((part.compute_variance(rows) / noise).sum() < _NEGLIGIBLE_VARIANCE)
