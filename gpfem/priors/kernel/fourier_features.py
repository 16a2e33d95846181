"""A kernel's process as Fourier features, for meshes too large or too fine for dense matrices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp

from ...fem.space import Space
from ...gp.conditioning import Conditioning
from ...gp.kernels import Kernel
from ...gp.spectral import FeatureFamily, build_features
from ...linalg.chunks import split_into_chunks
from ...linalg.threads import map_in_threads
from ...mwr.projections import SampledProjection
from .exact import ProjectedProcess
from .rows import Rows

_CELL_SIZE_QUANTILES = 0, 0.1, 0.3, 0.5, 0.7, 0.9, 1  # so that a graded mesh's extremes count
_RESOLVED_PHASE = 3  # radians per cell and degree; about half a wavelength
_MAX_GIGABYTES = 4  # for the projections of all features
_BLOCK_SIZE = 32  # frequencies projected at once; bounds the temporary arrays
_LEVERAGE_POWER = -1 / 3  # between -1/2 for random frequencies and 0 for an exact quadrature
_MIN_RESIDUAL = 0.25  # of a feature's variance; bounds the leverage correction
_FEATURES_PER_NEIGHBOR = 12  # more observations would exhaust the variance of the features
_MIN_NEIGHBORS, _MAX_NEIGHBORS = 24, 96  # Dirichlet nodes per cluster; bounds its Gram matrix
_MIN_SPACING = 1e-9  # of the domain's extent; bounds the number of box levels
_MIN_CLUSTER_SIZE = 6  # Dirichlet node spacings; bounds the number of clusters


def build_mesh_features(kernel: Kernel, space: Space, count: int) -> list[FeatureFamily]:
    """The kernel's features, with frequencies concentrated on the unresolved scales."""
    nodes = space.geometry.nodes
    sizes = np.quantile(np.ptp(nodes, axis=1).max(axis=0), _CELL_SIZE_QUANTILES)
    degree = space.shapes.degree

    def compute_response(wavenumbers: np.ndarray) -> np.ndarray:
        unresolved = (np.outer(sizes, wavenumbers) / (_RESOLVED_PHASE * degree)) ** (2 * degree + 2)
        return unresolved / (1 + unresolved)

    families = build_features(kernel, len(nodes), count, compute_response)
    size = 16e-9 * space.size * space.component_count**2 * sum(map(len, families))
    if size > _MAX_GIGABYTES:
        raise MemoryError(
            f"A kernel prior here would take {size:,.1f} GB; the limit is {_MAX_GIGABYTES}. "
            "Leave out prior=, or use a single Matern kernel or a coarser mesh."
        )
    return families


@dataclass(frozen=True, eq=False)
class FeatureExpansion:
    """w = Σ ξⱼ fⱼ in each component, over `families` of features, and each feature's projection."""

    families: list[FeatureFamily]
    projection: SampledProjection

    @cached_property
    def count(self) -> int:
        """The number of ξ, over all components."""
        P = self.projection
        return P.space.component_count * sum(
            family(P.points[:, :1]).shape[1] for family in self.families
        )

    def evaluate_features(self, rows: Rows, terms: tuple[tuple[int, int], ...]) -> np.ndarray:
        """Z, (n, k), with Z Zᵀ the covariance of `rows`; `terms` are as in `ProjectedProcess`."""
        out = []
        for family, coefficients in self._blocks:
            direct = np.zeros((rows.shape[0], *coefficients.shape[1:]))
            for (c, axes), weights in rows.weights.items():
                direct[:, c] += weights @ family(rows.points, axes) if weights.nnz else 0
            projected = rows.trial @ coefficients.reshape(len(coefficients), -1)
            out += [a * direct.reshape(projected.shape) + b * projected for a, b in terms]
        return np.hstack(out)

    @cached_property
    def _blocks(self) -> list[tuple[Callable, np.ndarray]]:
        """A few features at a time, with the DOFs of their projections, (N, width, features)."""
        parts = [
            partial(family, part=slice(first, first + _BLOCK_SIZE))
            for family in self.families
            for first in range(0, len(family), _BLOCK_SIZE)
        ]
        coefficients = map_in_threads(self.projection.stream_coefficients, parts)
        return list(zip(parts, coefficients, strict=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class SpectralProcess(ProjectedProcess):
    """A `ProjectedProcess` of an `expansion`, conditioned to equal its mean at the DOFs in `known`.

    A short series would have no variance left after a thousand such observations. So each row is
    conditioned on a few: all that are near it, and ever sparser ones farther off.
    """

    expansion: FeatureExpansion
    known: Rows | None = None

    def condition_on_dirichlet_values(self, rows: Rows) -> SpectralProcess:
        """Observe that the point values `rows` equal their means."""
        return replace(self, known=rows)

    def compute_variance(self, rows: Rows) -> np.ndarray:
        """The variance of each row."""
        out = np.empty(rows.shape[0])
        for index, features in self._iterate_features(rows):
            out[index] = np.einsum("ij,ij->i", features, features)
        return out

    def compute_covariance(self, rows: Rows) -> np.ndarray:
        """The covariance of the rows, (n, n)."""
        root = np.empty((rows.shape[0], self._rank))
        for index, features in self._iterate_features(rows):
            root[index] = features
        return root @ root.T

    def draw_samples(self, rows: Rows, size: int, rng: np.random.Generator) -> np.ndarray:
        """Joint draws, (size, n)."""
        out, xi = np.empty((size, rows.shape[0])), rng.standard_normal((size, self._rank))
        for index, features in self._iterate_features(rows) if size else ():
            out[:, index] = xi @ features.T
        return out + self.compute_mean(rows)

    @property
    def _rank(self) -> int:
        return len(self.terms) * self.expansion.count

    def _iterate_features(self, rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Groups of rows, each with a root of its covariance."""
        if not rows.shape[0]:
            return
        labels, centres = self._cluster_rows(rows)
        order = np.argsort(labels, kind="stable")
        for part in split_into_chunks(len(order), 2 * self._rank):
            index = order[part]
            features = self.expansion.evaluate_features(rows[index], self.terms)
            if self.known is not None:
                cluster_labels, starts = np.unique(labels[index], return_index=True)
                for label, group in zip(
                    cluster_labels, np.split(features, starts[1:]), strict=True
                ):
                    basis, gains = self._compute_observed_subspace(centres[:, label])
                    group -= group @ basis.T @ basis
                    group *= gains
            yield index, features

    def _compute_observed_subspace(self, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The subspace of ξ observed near `centre`, (m, k), and a factor on its complement."""
        features, positions, spacing, _ = self._boundary
        distance = np.linalg.norm(positions - centre[:, None], axis=0)
        chosen = features[np.argsort(distance / spacing)[: self._neighbours]]
        conditioning = Conditioning().add_observations(
            np.empty((0, len(chosen))), chosen @ chosen.T, np.zeros(len(chosen))
        )
        basis = conditioning.whiten_vectors(chosen)
        # Unlike a continuous spectrum, a feature partly explains itself, by its leverage.
        return basis, np.maximum(1 - (basis**2).sum(axis=0), _MIN_RESIDUAL) ** _LEVERAGE_POWER

    @property
    def _neighbours(self) -> int:
        max_count = max(self._rank // _FEATURES_PER_NEIGHBOR, _MIN_NEIGHBORS)
        return (
            max_count
            if self.known is None or self.known.shape[0] <= max_count
            else min(max_count, _MAX_NEIGHBORS)
        )

    @cached_property
    def _boundary(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple]:
        """The known values' features, positions and effective spacings, and a tree."""
        from scipy.spatial import cKDTree

        assert self.known is not None
        positions = _compute_centroids(self.known)
        extent = np.ptp(self.projection.space.points, axis=1).max()
        gaps = cKDTree(np.unique(positions.T, axis=0)).query(positions.T, k=2)[0][:, 1]
        tree, gaps = cKDTree(positions.T), gaps.clip(_MIN_SPACING * extent, extent)
        spacing, component_count = gaps.copy(), self.projection.space.component_count
        for size in extent / 2.0 ** np.arange(int(np.log2(extent / gaps.min())), -1, -1):
            # The node with the widest spacing in each box represents the whole box.
            order = np.argsort(-spacing, kind="stable")
            component = self.known.trial.indices % component_count
            boxes = np.vstack([positions // size, component])[:, order]
            first = order[np.unique(boxes, axis=1, return_index=True)[1]]
            spacing[first] = np.maximum(spacing[first], size)
        return (
            self.expansion.evaluate_features(self.known, self.terms),
            positions,
            spacing,
            (tree, gaps),
        )

    def _cluster_rows(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Label rows by boxes that grow with the distance from the known values; and centres."""
        if self.known is None or self.known.shape[0] <= self._neighbours:
            return np.zeros(rows.shape[0], int), rows.points[:, :1]
        (tree, gaps), positions = self._boundary[3], _compute_centroids(rows)
        distance, nearest = tree.query(positions.T)
        size = 2.0 ** np.floor(np.log2(np.maximum(2 * distance, _MIN_CLUSTER_SIZE * gaps[nearest])))
        centres = (positions // size + 0.5) * size
        _, first, labels = np.unique(centres, axis=1, return_index=True, return_inverse=True)
        return labels.ravel(), centres[:, first]


def _compute_centroids(rows: Rows) -> np.ndarray:
    """The centre of each row's weights, (dim, n)."""
    weights: sp.csr_matrix = sum(abs(w) for w in rows.weights.values())
    return (weights @ rows.points.T).T / np.maximum(weights @ np.ones(weights.shape[1]), 1e-300)
