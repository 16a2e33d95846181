"""Detect a function of the exact solution that is unbounded in a region.

The shape of the boundary and its conditions give the vertices at which a singularity is possible.
Solving on a mesh graded towards them shows whether the function does grow there.
"""

import logging
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from ..errors import EstimationError
from ..estimators.base import ErrorEstimate
from ..estimators.p_enrichment.estimate import PEnrichmentEstimate
from ..fem.embedding import Embedding
from ..fem.facets import Facets
from ..fem.field import DerivedField
from ..fem.space import Space
from ..meshes.refine import grade
from .enrichment import find_enrichment
from .pointwise import evaluate_at_coefficients

logger = logging.getLogger(__name__)

# Interior angles, in degrees, above which a gradient can be singular. Each allows for the angle
# between two facets of a polygon that stands for a curve.
_REENTRANT_ANGLE = 215  # with the same condition on both sides; in theory 180
_MIXED_ANGLE = 115  # between two different conditions; in theory 90
_CLAMP_ANGLE = 45  # between a clamped and a free side of an elastic body; about 60 for ν = 0.3
_CRACK_ANGLE = 170  # between the normals of two sides, which are then the faces of a slit
_MAX_TESTED_VERTICES = 6  # those with the largest errors; each adds a graded patch
_PROBE_LEVELS, _GRADING_LEVELS = (2, 5, 8), 10  # halvings of the distance to the vertex
_MIN_INCREMENT_RATIO = 0.85  # between successive probes; 1 for log r, and 0.125 if smooth
_MIN_GROWTH = 0.05  # the last increment over the value; the mesh error can cause less
_POLYGON_GROWTH = 1.0  # the same at a mere kink of the boundary: r^(-1/3)
# Without a graded solve: the correction at a singular vertex over its value, and over its
# neighbours' median. At a possible singularity, and at any other vertex.
_CORNER_THRESHOLDS, _PEAK_THRESHOLDS = (0.1, 1.5), (0.3, 4)


def check_bounded(
    estimate: ErrorEstimate,
    part: int | None,
    function: Callable,
    sign: int,
    errors: np.ndarray,
    peak_vertex: int,
) -> None:
    """Refuse if `sign` times the `function` is not bounded above in a region.

    Parameters
    ----------
    errors
        The function's standard deviation at each vertex; -inf outside the region.
    peak_vertex
        The vertex with the largest upper bound.
    """
    field = (estimate.field if part is None else estimate.field.parts[part]).derive_field(function)
    enrichment, in_region = find_enrichment(estimate), np.isfinite(errors)
    if enrichment is not None:
        vertex = _test_by_grading(enrichment, field, sign, errors)
    else:
        corners = find_possible_singularities(field.trial.scalar, None) & in_region
        vertex = _test_corrections(estimate, field, sign, corners, peak_vertex)
    if vertex is None or vertex < 0:  # on a distributed mesh, the vertex's own rank raises
        return
    (local, *_), (cell, *_) = np.nonzero(field.trial.mesh.t == vertex)
    location = ", ".join(f"{x:.6g}" for x in field.trial.geometry.nodes[:, local, cell])
    name = "maximum" if sign > 0 else "minimum"
    raise EstimationError(
        f"The exact solution is singular at ({location}), as at a re-entrant corner, the end of a "
        f"clamp or a point load, so this {name} is infinite. Ask for it elsewhere: on a named "
        f'boundary or subdomain, find_{name}(on="fillet"), or on the cells that a function '
        f"selects, find_{name}(on=lambda x: x[0] > 0.5)."
    )


def find_possible_singularities(space: Space, dirichlet_mask: np.ndarray | None) -> np.ndarray:
    """A mask of the vertices at re-entrant corners, changes of condition and point supports."""
    mesh, (sides, cells) = space.mesh, space.boundary
    mask = np.zeros(mesh.t.max() + 1, bool)
    if mesh.dim() == 1 or not len(cells):
        return mask
    local = np.array(mesh.refdom.facets)[sides].T
    vertices, facets = mesh.t[local, cells], Facets(space.scalar, sides, cells)
    owners = np.tile(np.arange(len(cells)), len(vertices))
    incidence = sp.csr_matrix(
        (np.ones(vertices.size), (owners, vertices.ravel())), (len(cells), len(mask))
    )
    a, b = sp.triu(incidence @ incidence.T >= mesh.dim() - 1, 1).nonzero()
    normals, centres = facets.normals, space.geometry.nodes[:, local, cells].mean(axis=1)
    turns = np.degrees(np.arccos(np.sum(normals[:, a] * normals[:, b], axis=0).clip(-1, 1)))
    is_convex = (
        np.sum((centres[:, b] - centres[:, a]) * (normals[:, b] - normals[:, a]), axis=0) > 0
    )
    angles = np.where(is_convex & (turns < _CRACK_ANGLE), 180 - turns, 180 + turns)
    limits = np.full(len(a), _REENTRANT_ANGLE)
    if dirichlet_mask is not None:
        nodes = dirichlet_mask.reshape(space.size, -1)
        conditions = nodes[facets.nodes].all(axis=0)
        changes = conditions[a] != conditions[b]
        limits[changes.any(axis=1)] = _MIXED_ANGLE
        limits[changes.all(axis=1) & (nodes.shape[1] > 1)] = _CLAMP_ANGLE
        mask[mesh.t] = (
            nodes[space.cells[: len(mesh.t)]].sum(axis=2)
            > ((incidence.T @ conditions > 0).sum(axis=1)[mesh.t])
        )
    is_sharp = angles > limits
    mask[incidence[a[is_sharp]].multiply(incidence[b[is_sharp]]).nonzero()[1]] = True
    return mask


def _test_by_grading(
    enrichment: PEnrichmentEstimate, field: DerivedField, sign: int, errors: np.ndarray
) -> int | None:
    problem, mesh = enrichment.problem, field.trial.mesh
    space, count = problem.space, len(errors)
    corners, partition = np.zeros(count, bool), space.partition
    if partition.reduce_any(_depends_on_gradient(field)):
        mask = problem.system.dirichlet_mask
        corners = partition.evaluate_at_vertices(find_possible_singularities, space, mask)[:count]
        is_kink = space.on_boundary[:count] & ~corners
    else:
        is_kink = corners
    is_candidate = corners | np.isin(np.arange(count), enrichment.singular_vertices)
    vertices = _select_separate_vertices(space, np.where(is_candidate, errors, -np.inf))
    if not vertices:
        return None
    logger.info("Grading towards vertices %s to test them for a singularity", vertices)
    embedding = Embedding(
        space, grade(space.mesh, [v for v in vertices if v >= 0], _GRADING_LEVELS)
    )
    graded = type(enrichment)(problem, embedding, enrichment.model)
    try:
        u = graded.prolonged_solution + graded.error
    except EstimationError:  # the problem cannot be assembled on that mesh, so assume the worst
        return vertices[0]
    field, centre = (
        graded.field.derive_field(field.function),
        mesh.refdom.p.mean(axis=1, keepdims=True),
    )
    for vertex in vertices:
        local, cells = np.nonzero(mesh.t == vertex)
        corner = mesh.refdom.p[:, local]
        probes = (corner + (centre - corner) / 2**level for level in _PROBE_LEVELS)
        far, middle, near = (
            partition.reduce_max(
                (sign * _evaluate_in_cells(field, u, cells, X)).max() if len(cells) else -np.inf
            )
            for X in probes
        )
        is_at_kink = partition.reduce_any(vertex >= 0 and is_kink[vertex])
        growth = _POLYGON_GROWTH if is_at_kink else _MIN_GROWTH
        if near - middle > max(_MIN_INCREMENT_RATIO * (middle - far), growth * abs(middle)):
            return vertex
    return None


def _test_corrections(
    estimate: ErrorEstimate, field: DerivedField, sign: int, corners: np.ndarray, peak_vertex: int
) -> int | None:
    """A singularity shows as a vertex whose value V⁺ raises far more than its neighbours'."""
    mesh, u = field.trial.mesh, estimate.prolonged_solution
    is_tested = corners.copy()
    is_tested[peak_vertex] = True
    patch = np.flatnonzero(is_tested[mesh.t].any(axis=0))
    t, X = mesh.t[:, patch], np.repeat(mesh.refdom.p, len(patch), axis=1)
    before, after = np.full((2, len(corners)), -np.inf)
    for out, coefficients in (before, u), (after, u + estimate.modes.estimate):
        values = sign * _evaluate_in_cells(field, coefficients, np.tile(patch, len(t)), X)
        np.maximum.at(out, t.ravel(), values)
    for vertex in sorted(np.flatnonzero(is_tested), key=lambda v: -after[v]):
        neighbours = np.setdiff1d(t[:, (t == vertex).any(axis=0)], vertex)
        usual = np.median(abs(after[neighbours] - before[neighbours]))
        relative, outlying = _CORNER_THRESHOLDS if corners[vertex] else _PEAK_THRESHOLDS
        if after[vertex] - before[vertex] > max(relative * abs(before[vertex]), outlying * usual):
            return int(vertex)
    return None


def _evaluate_in_cells(
    field: DerivedField, coefficients: np.ndarray, cells: np.ndarray, X: np.ndarray
) -> np.ndarray:
    """A scalar function at points of the user's `cells`, (n,)."""
    points = field.map_to_space(cells, X)
    return evaluate_at_coefficients(field, coefficients[:, None], *points)[0, 0]


def _depends_on_gradient(field: DerivedField) -> bool:
    space = field.space
    cells, X = np.zeros(1, int), space.shapes.nodes.mean(axis=1, keepdims=True)
    jet = np.random.default_rng(0).uniform(1, 2, (space.component_count, 1 + space.mesh.gdim()))
    values_only = jet * (np.arange(jet.shape[1]) == 0)
    with np.errstate(all="ignore"):
        first, second = (field.evaluate_function(j, cells, X) for j in (jet, values_only))
    return not np.array_equal(first, second) or not first.any()


def _select_separate_vertices(space: Space, scores: np.ndarray) -> list[int]:
    """The vertices with the highest finite `scores`, of which no two share a cell.

    On a distributed mesh, a vertex that only other ranks have is listed as -1.
    """
    t, partition, layout = space.mesh.t, space.partition, space.partition.vertices
    scores, selected = layout.max_shared(scores).copy(), list[int]()
    while len(selected) < _MAX_TESTED_VERTICES and np.isfinite(partition.reduce_max(scores.max())):
        selected.append(layout.find_argmax(scores))
        scores[t[:, (t == selected[-1]).any(axis=0)]] = -np.inf
        scores = -layout.max_shared(-scores)
    return selected
