"""Decide whether close eigenvalues are repeated, and find the exact mode nearest to a column.

The mesh splits a repeated eigenvalue, and mixes the modes of distinct ones whose gap is below their
errors. Both look the same on one mesh. So the operator on the span of such a cluster, a small
symmetric matrix, is computed on ever more accurate spaces until its eigenvectors are known.
"""

import logging
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...errors import EstimationError
from ...linalg.precision import TINY
from ..base import ErrorEstimate
from ..offset import OffsetEstimate
from .models import ModeEstimator

logger = logging.getLogger(__name__)

# Of the shifted eigenvalue. A gap is resolved down to the first while that is cheap, and then down
# to the second. If no finer level is affordable, one below the third counts as zero too.
_CHEAP_GAP_RTOL, _GAP_RTOL, _MAX_GAP_RTOL = 1e-7, 1e-5, 1e-4
_FIRST_SLOPES = 0, 1 / 16, 1 / 4  # of a level's error over the last: at orders infinity, 4 and 2
_MAX_CHEAP_UNKNOWNS = {
    1: 2000,
    2: 12_000,
    3: 3000,
}  # by dimension, of the last level: under a second
_MAX_LEVELS = 5
_DISTINCT_GAP, _RESOLVED_GAP = 2, 10  # times its uncertainty: it is not zero; angles are within 6°
# The same while that is cheap. On a symmetric mesh, a rotation of 0.4° can reduce coverage to 93%.
_CHEAP_RESOLVED_GAP = 1000
_MAX_RATIO = 0.7  # of successive changes; bounds the extrapolation at a singularity
# The uncertainty is the last change of the limit times 3 r / (1 - r), for a ratio r of successive
# changes, but at least times the second value.
_RATIO_SAFETY, _MIN_UNCERTAINTY_FACTOR = 3, 0.2
_MEAN_ERROR_FRACTION = (
    0.15  # by this much, the errors of equal eigenvalues differ on an uneven mesh
)
_ROUNDING_MARGIN = 10
# On each vector of an eigenspace that may be several: the nearest exact mode of up to three is less
# than 1.96 times this far from any unit vector in it.
_UNRESOLVED_WEIGHT = 0.5
_RIVAL_OVERLAP, _RIVAL_WEIGHT = 0.8, 0.6  # a mode that is this nearly the nearest is covered too
_NEGLIGIBLE_UNCERTAINTY = 0.02  # of the estimated error; about what a correction leaves of it


class ClusterSpectrum(NamedTuple):
    """The exact operator on a cluster, in the basis of its m discrete eigenvectors.

    Attributes
    ----------
    vectors, other_vectors
        Its eigenvectors, (m, m); and those of a matrix that is as far from it as its uncertainty.
    labels
        The eigenspace of each, (m,).
    is_resolved
        For each eigenspace, whether it is known to be only one.
    """

    vectors: np.ndarray
    other_vectors: np.ndarray
    labels: np.ndarray
    is_resolved: np.ndarray

    def find_nearest_mode(self, coordinates: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The unit exact mode nearest to these `coordinates`, (m,), and its uncertainties."""
        unit = coordinates / np.linalg.norm(coordinates)

        def project_onto(vectors: np.ndarray, label: int) -> np.ndarray:
            span = vectors[:, self.labels == label]
            projection = span @ (span.T @ unit)
            return projection / (np.linalg.norm(projection) + TINY)

        overlaps = np.sqrt(np.bincount(self.labels, abs(self.vectors.T @ unit) ** 2))
        label, *others = np.argsort(-overlaps)
        mode = project_onto(self.vectors, label)
        uncertainties = [project_onto(self.other_vectors, label) - mode]
        rivals = [other for other in others if overlaps[other] > _RIVAL_OVERLAP * overlaps[label]]
        uncertainties += [_RIVAL_WEIGHT * (project_onto(self.vectors, r) - unit) for r in rivals]
        if not self.is_resolved[label]:
            uncertainties += list(_UNRESOLVED_WEIGHT * self.vectors.T[self.labels == label])
        return mode, uncertainties


def resolve_cluster(estimator: ModeEstimator) -> ClusterSpectrum:
    """Extrapolate the matrix of the cluster that is the `estimator`'s problem."""
    problem = estimator.problem
    scale, size = abs(problem.values - problem.shift).mean(), len(problem.values)
    max_cheap_unknowns = _MAX_CHEAP_UNKNOWNS[problem.dim]
    matrices = [np.diag(problem.values)]
    limits = matrices[:]
    for level in islice(estimator.iterate_levels(), _MAX_LEVELS):
        matrices.append(level.compute_cluster_matrix())
        previous = limits
        if len(matrices) > 2:
            limit, factor = _extrapolate_matrices(*matrices[-3:])
            limits = [limit]
        else:  # two matrices do not show the order
            limit, factor = matrices[1], level.splitting
            limits = [limit + s / (1 - s) * (limit - matrices[0]) for s in _FIRST_SLOPES]
        change = factor * min((_remove_trace(limit - p) for p in previous), key=np.linalg.norm)
        rounding = _ROUNDING_MARGIN * level.rounding.max()
        uncertainty = max(np.linalg.norm(change, 2), _estimate_mean_error(matrices)) + rounding
        values, vectors = np.linalg.eigh(limit)
        gaps = np.diff(values)
        logger.info("Cluster of %d eigenvalues: gaps %s ± %.2g", size, gaps, uncertainty)
        is_distinct = gaps > max(_DISTINCT_GAP * uncertainty, _CHEAP_GAP_RTOL * scale)
        # A gap far below its uncertainty is zero, or else a coincidence.
        least_gaps = np.diff(np.linalg.eigvalsh(limits)).min(axis=0)
        relative_gaps = np.where(is_distinct, 0, least_gaps - rounding) / scale
        is_cheap = len(level.system.b) <= max_cheap_unknowns
        rtol, margin = (
            (_CHEAP_GAP_RTOL, _CHEAP_RESOLVED_GAP) if is_cheap else (_GAP_RTOL, _RESOLVED_GAP)
        )
        if relative_gaps.max() <= rtol and np.all(gaps[is_distinct] > margin * uncertainty):
            break
    labels = np.cumsum(np.append(0, is_distinct))
    is_resolved = np.bincount(labels[1:], relative_gaps > _MAX_GAP_RTOL, labels[-1] + 1) == 0
    return ClusterSpectrum(vectors, np.linalg.eigh(limit + change)[1], labels, is_resolved)


def estimate_clustered_mode(
    estimator: ModeEstimator, spectrum: ClusterSpectrum, mode: np.ndarray, mass: float
) -> ErrorEstimate:
    """The error of the user's `mode`, (N,), with this `mass`, in the `estimator`'s cluster."""
    problem = estimator.problem
    target, uncertainties = spectrum.find_nearest_mode(problem.compute_coordinates(mode))
    scale = np.sqrt(mass / (problem.masses @ abs(target) ** 2))
    inner = estimator.estimate_combination(scale * target, is_for_values=False)[0]
    exact, *others = (problem.modes @ (scale * each) for each in (target, *uncertainties))
    return _ClusteredEstimate(inner, mode - exact, np.zeros(len(mode)), tuple(others))


@dataclass(frozen=True, eq=False)
class _ClusteredEstimate(OffsetEstimate):
    def estimate_next_level(self) -> ErrorEstimate:  # type: ignore[override]
        uncertainty = np.linalg.norm([self._prolongation @ mode for mode in self.data_modes])
        if uncertainty > _NEGLIGIBLE_UNCERTAINTY * np.linalg.norm(self.inner.modes.estimate):
            raise EstimationError(
                "This mode has no corrected solution: its eigenvalue is too close to another for "
                "the mesh to separate their modes accurately. Refine the mesh."
            )
        return self.inner.estimate_next_level()


def _extrapolate_matrices(*matrices: np.ndarray) -> tuple[np.ndarray, float]:
    """Aitken's limit of three `matrices`, and the factor on its change that gives its error."""
    first, second = (_remove_trace(change) for change in np.diff(matrices, axis=0))
    norm = np.linalg.norm(first) + np.sqrt(TINY)
    slope = np.clip(np.sum(first * second) / norm**2, 0, _MAX_RATIO)
    ratio = min(np.linalg.norm(second) / norm, _MAX_RATIO)
    factor = max(_RATIO_SAFETY * ratio / (1 - ratio), _MIN_UNCERTAINTY_FACTOR)
    return matrices[-1] + slope / (1 - slope) * second, factor


def _estimate_mean_error(matrices: list[np.ndarray]) -> float:
    """The least uncertainty of the gaps: a fraction of the error left in the mean eigenvalue."""
    if len(matrices) < 3:
        return 0.0
    first, second = abs(np.diff([matrix.diagonal().mean() for matrix in matrices[-3:]]))
    ratio = min(second / (first + TINY), _MAX_RATIO)
    return _MEAN_ERROR_FRACTION * second * ratio / (1 - ratio)


def _remove_trace(matrix: np.ndarray) -> np.ndarray:
    """A multiple of the identity changes neither gaps nor eigenvectors."""
    return matrix - np.trace(matrix) / len(matrix) * np.eye(len(matrix))
