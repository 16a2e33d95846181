"""Reach the estimator behind an error estimate, for quantities that solve on it again."""

from ..estimators.base import ErrorEstimate, EstimateWrapper
from ..estimators.h_refinement.estimate import HRefinementEstimate
from ..estimators.hierarchical import HierarchicalEstimate
from ..estimators.offset import OffsetEstimate
from ..estimators.p_enrichment.estimate import PEnrichmentEstimate


def find_enrichment(estimate: ErrorEstimate) -> PEnrichmentEstimate | None:
    """The p-enrichment of the same problem on the same mesh, if `estimate` is or wraps one."""
    inner = _unwrap_estimate(estimate, HierarchicalEstimate)
    return inner if isinstance(inner, PEnrichmentEstimate) else None


def find_refinement(estimate: ErrorEstimate) -> HRefinementEstimate | None:
    """The same for an h-refinement."""
    inner = _unwrap_estimate(estimate, OffsetEstimate)
    return inner if isinstance(inner, HRefinementEstimate) else None


def _unwrap_estimate(estimate: ErrorEstimate, wrapper: type[EstimateWrapper]) -> ErrorEstimate:
    """What is inside any such `wrapper` and any geometry error."""
    estimate = estimate.inner if isinstance(estimate, wrapper) else estimate
    geometry = estimate.geometry
    return geometry.inner if geometry and geometry is estimate else estimate
