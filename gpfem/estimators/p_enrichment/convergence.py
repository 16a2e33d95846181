"""Refine V⁺ at singularities and unresolved features until the estimated error converges."""

import copy
import logging
from dataclasses import replace

import numpy as np

from ...errors import TooCoarseError
from ...fem.embedding import Embedding
from ...meshes.refine import Refinement, refine
from ...problems.base import Problem, ProblemModel
from ..base import CONVERGENCE_RTOL, MAX_RELATIVE_CHANGE
from .corners import find_sharp_corners
from .cross_points import find_cross_points
from .cut_cells import find_cut_cells
from .estimate import DomainCorrection, PEnrichmentEstimate
from .preparation import get_unrefined_embedding
from .regularity import RegularityIndicators

logger = logging.getLogger(__name__)

_MAX_ROUNDS = 10  # each grades by up to 8 levels; more would pass the precision of coordinates
_ROUNDING_MARGIN = 100  # an error below this multiple of the rounding error is not refined for
# With fewer unknowns, one degree more frees next to no DOF; refine first, up to this many cells.
_MIN_UNKNOWNS, _MAX_INITIAL_CELLS = 4, 64
# V⁺ may have this many times the user's cells; or, if more, what a few seconds' work allows.
_MAX_CELL_GROWTH, _AFFORDABLE_CELLS, _AFFORDABLE_MATRIX_ENTRIES = 4, 330_000, 25e6
# Over the components, which multiply each row's entries; the refined patch is factorised.
_MAX_UNKNOWNS_3D = 900_000
_COSTLY_ENTRIES_3D = 1e7  # of cell matrices; past this, a covered estimate is not refined further
_COSTLY_GRADED_ENTRIES_3D = 3e6  # of the graded cells; past this, the error of u⁺ is extrapolated
_CELLS_PER_GRADED_CELL = 3  # at least; predicts the cost of grading towards cross points
# Of the energy of a geometry error: a surplus below this is not worth resolving further.
_NEGLIGIBLE_SURPLUS = 0.01
_MIN_GRADING_LEVELS = 4  # in a later round; a smaller step says too little about a cross point


def estimate_by_enrichment(
    problem: Problem,
    model: ProblemModel,
    correction: DomainCorrection | None = None,
    previous: PEnrichmentEstimate | None = None,
    estimate_type: type[PEnrichmentEstimate] = PEnrichmentEstimate,
) -> PEnrichmentEstimate:
    """Solve `model` on V⁺, refined as far as needed.

    `previous` is the estimate whose enriched system `problem` is, if there is one.

    Raises
    ------
    TooCoarseError
        If the estimate does not converge within the size limit of V⁺.
    """
    partition = problem.space.partition
    estimate = estimate_type(
        problem, _build_initial_embedding(problem), model, correction=correction
    )
    max_cells, max_first_cells = _compute_cell_limits(estimate)
    singular_vertices = previous.singular_vertices if previous else ()
    change = previous_jumps = np.inf
    for round_index in range(_MAX_ROUNDS):
        space, factor, is_first = estimate.space, estimate.extrapolation_factor, not round_index
        largest_error = partition.reduce_max(abs(estimate.total_error).max())
        is_rounding = largest_error < _ROUNDING_MARGIN * problem.rounding
        if change * max(1, factor) <= CONVERGENCE_RTOL or is_rounding:
            return estimate
        entries = space.cell_count * space.cell_entry_count
        is_costly = space.mesh.dim() == 3 and entries > _COSTLY_ENTRIES_3D
        if is_costly and change * max(1, factor) <= MAX_RELATIVE_CHANGE:
            return estimate
        stiffness, dirichlet_mask = estimate.stiffness, estimate.system.dirichlet_mask
        corners = is_first and space.partition.evaluate_at_vertices(
            find_sharp_corners, space, dirichlet_mask, stiffness
        )
        indicators = _compute_indicators(estimate, corners)
        # The next change would be about as much smaller than the last as the gradient jumps are.
        vertices = space.partition.vertices
        jumps = vertices.compute_sum(indicators.gradient_jumps)
        if change <= MAX_RELATIVE_CHANGE and (
            change * max(2 * jumps / previous_jumps, factor) <= CONVERGENCE_RTOL
        ):
            return estimate
        previous_jumps = jumps

        cross_points, exponent = find_cross_points(space, dirichlet_mask, stiffness)
        graded_cell_count = partition.reduce_sum(np.isin(space.mesh.t, cross_points).sum())
        if _CELLS_PER_GRADED_CELL * graded_cell_count > max_cells:
            break
        # After a large change, a singular vertex is graded again whatever its indicators say.
        unconverged = singular_vertices if change > MAX_RELATIVE_CHANGE else ()
        known = np.union1d(cross_points, np.array(unconverged, int))
        surplus = vertices.compute_sum(indicators.surplus)
        is_geometric = surplus < _NEGLIGIBLE_SURPLUS * indicators.total
        if estimate.correction and is_geometric and not len(known):
            return estimate
        is_singular = partition.reduce_any(singular_vertices)
        is_unconverged = MAX_RELATIVE_CHANGE < change < np.inf and not is_singular
        step, found, levels = indicators.plan_refinement(
            known, _find_cut_cells(estimate), corners, is_unconverged
        )
        if graded_cell_count and levels < (1 if is_first else _MIN_GRADING_LEVELS):
            break
        if step.mesh is space.mesh:
            return estimate
        if previous and is_first and (bounded := _extrapolate_error(previous, estimate, step)):
            return bounded
        cell_count = partition.reduce_sum(step.mesh.nelements)
        is_needed = round_index < 2 and change > MAX_RELATIVE_CHANGE
        if cell_count > (max_first_cells if is_needed else max_cells):
            break

        singular_vertices = tuple(found)
        factor = 1 / np.expm1(np.log(4) * exponent * max(levels, 1))  # of a geometric series
        estimate, change = _refine_estimate(estimate, step, singular_vertices, factor)
        logger.info(
            "Refinement round %d of V⁺: %d cells, %d singular vertices, relative change %.2g",
            *(round_index + 1, cell_count, len(found), change),
        )
    if change <= MAX_RELATIVE_CHANGE:
        return estimate
    raise TooCoarseError(
        "The mesh is too coarse for error bars: the estimated error did not converge within the "
        f"{max_cells:,.0f} cells allowed for the enriched space. Refine the mesh, above all at "
        "corners, and check that the problem is well posed."
    )


def _extrapolate_error(
    previous: PEnrichmentEstimate, estimate: PEnrichmentEstimate, step: Refinement
) -> PEnrichmentEstimate | None:
    """`estimate` with a bound on what a costly `step` would add, if the degrees converge fast.

    If `previous` was graded, its last change is the bound. If not, its singularities are mild:
    their error falls at least as p⁻², so all further degrees add about as much as this one.
    """
    entries = step.is_moved.sum() * estimate.space.cell_entry_count
    if step.mesh.dim() < 3 or entries <= _COSTLY_GRADED_ENTRIES_3D:
        return None
    change = previous.further_change
    change = estimate.total_error if change is None else estimate.embedding.prolongation @ change
    bounded = copy.copy(estimate)  # with its cached solution
    space, error = estimate.space, estimate.total_error
    remainders = change, estimate.build_floor(error)
    vars(bounded).update(remainders=remainders, singular_vertices=previous.singular_vertices)
    data = [mode.vector for mode in bounded.modes.low_rank if mode.kind == "data"]
    new = space.compute_squared_norms(np.column_stack([error, *data]))
    old = previous.space.compute_squared_norms(previous.total_error)
    return bounded if new.sum() <= MAX_RELATIVE_CHANGE**2 * old.sum() else None


def _compute_cell_limits(estimate: PEnrichmentEstimate) -> tuple[float, float]:
    """The most cells of V⁺; and in its first two rounds, if the estimate is refused otherwise."""
    space = estimate.space
    user_cells = space.partition.reduce_sum(estimate.problem.basis.nelems)
    is_3d, component_count = space.mesh.dim() == 3, space.component_count
    entries = len(space.shapes) ** 2 * component_count ** (1 + is_3d)
    affordable = min(_AFFORDABLE_CELLS, _AFFORDABLE_MATRIX_ENTRIES / entries)
    limit = max(_MAX_CELL_GROWTH * user_cells, affordable)
    if not is_3d:
        return limit, _MAX_CELL_GROWTH * limit
    unknowns_per_cell = component_count * space.node_count / space.cell_count
    cap = max(_MAX_UNKNOWNS_3D / component_count / unknowns_per_cell, 2 * space.cell_count)
    return min(limit, cap), min(_MAX_CELL_GROWTH * limit, cap)


def _build_initial_embedding(problem: Problem) -> Embedding:
    space, constraints = problem.space, problem.system.constraints
    embedding = get_unrefined_embedding(problem.basis, space)
    free_count = space.layout.compute_sum(~constraints.dirichlet_mask.reshape(space.size, -1).T)
    is_trivial = free_count + constraints.multiplier_count < _MIN_UNKNOWNS and space.mesh.dim() > 1
    reduce_sum = space.partition.reduce_sum
    while is_trivial and reduce_sum(embedding.refinement.mesh.nelements) < _MAX_INITIAL_CELLS:
        refinement = embedding.refinement
        embedding = Embedding(space, refinement.then(refine(refinement.mesh)))
    return embedding


def _compute_indicators(
    estimate: PEnrichmentEstimate, corners: np.ndarray | bool
) -> RegularityIndicators:
    """The regularity of u⁺ on the exact domain. `corners` is a mask of singular vertices."""
    mean, error, space, kinked_cells = estimate.on_domain
    indicators = RegularityIndicators.from_solution(space, mean, error, estimate.stiffness)
    if not len(kinked_cells):
        return indicators
    is_kept = corners | ~np.isin(np.arange(len(indicators.sizes)), space.mesh.t[:, kinked_cells])
    names = "surplus", "gradient_jumps", "missed", "weighted_surplus"
    return replace(indicators, **{name: is_kept * getattr(indicators, name) for name in names})


def _find_cut_cells(estimate: PEnrichmentEstimate) -> np.ndarray | None:
    """A mask of the cells in which the data jump. Only the unrefined mesh is searched."""
    problem = estimate.problem
    if estimate.space.mesh is not problem.space.mesh:
        return None
    has_error = abs(estimate.error) > _ROUNDING_MARGIN * problem.rounding
    residual = estimate.test_functions.T @ estimate.residual
    return find_cut_cells(
        problem,
        estimate.space,
        estimate.error,
        residual,
        estimate.system.dirichlet_mask & has_error,
    )


def _refine_estimate(
    old: PEnrichmentEstimate,
    step: Refinement,
    singular_vertices: tuple[int, ...],
    extrapolation_factor: float,
) -> tuple[PEnrichmentEstimate, float]:
    """The estimate after a refinement `step` of V⁺, and the relative change of ê in L2."""
    embedding = Embedding(old.problem.space, old.embedding.refinement.then(step))
    previous = Embedding(old.space, step, embedding.space).prolongation @ old.total_error
    vertices = (*{*old.singular_vertices, *singular_vertices},)
    new = type(old)(
        old.problem, embedding, old.model, previous, vertices, extrapolation_factor, old.correction
    )
    vars(new)["stiffness"] = old.stiffness[step.parents]
    change, size = (
        new.space.partition.reduce_sum(new.space.compute_squared_norms(e).sum())
        for e in (new.total_error - previous, new.total_error)
    )
    return new, np.sqrt(change / size)
