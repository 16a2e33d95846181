"""Split polygonal lines into straight segments, circular arcs, conics and splines.

A *segment* is a maximal run of collinear edges, so subdividing a mesh changes no segment. Vertex i
of a chain is the start of its segment i.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .models import (
    CORNER_ANGLE,
    ERROR_GAIN,
    FIT_RTOL,
    Circle,
    Reconstruction,
    ShapeModel,
    Spline,
    compute_angles,
    compute_flat_angles,
    normalize_vectors,
)
from .primitives import Quadric

COARSE_ARC_ANGLE = np.radians(52)  # Gmsh puts at least 7 vertices on a circle
_TIP_ANGLE = np.radians(80)  # up to this, a vertex between two smooth ones may be smooth too
_SMALL_ARC_RATIO = 0.9  # diameter over the width of the part, below which an octagon may be a hole
# Length ratios of adjacent segments that end a curve: if the longer has more edges, and otherwise.
_LINE_LENGTH_RATIO, _MAX_LENGTH_RATIO = 1.6, 4
_KINK_CURVATURE_RATIO = 4  # over the curvature at both neighbours; above it, a vertex is a corner
_MIN_EVIDENT_SEGMENTS = 4  # of a curve that is subdivided, or that may be a staircase of cell sides
_MIN_CONVEX_FRACTION = 0.7  # of such a curve's vertices, that turn the same way as the next
_MAX_SUBDIVISIONS = 256  # of a segment by repeated bisection
# Of length × angle³: a few percent of the gap between an arc and a second-order facet.
_QUADRATIC_GAP_FRACTION = 1e-3
_SPLINE_DEGREES = 5, 3  # of the reconstruction and of its alternative


def reconstruct_curves(
    points: np.ndarray, edges: np.ndarray, is_interior: np.ndarray, coordinate_error: float
) -> Reconstruction:
    """Find the curve that each of the `edges` (2, n) between `points` (gdim, m) approximates.

    Edges in the mask `is_interior` separate groups of cells, which may have been selected by
    position. They need more evidence of a curve than the boundary does.
    """
    result = Reconstruction.create_straight(edges.shape[1])
    if not edges.size:
        return result
    # Half-edge 2 e + k runs along edge e from its end k.
    starts, ends = edges.T.ravel(), edges[::-1].T.ravel()
    directions = normalize_vectors(points[:, ends] - points[:, starts])
    successors = _find_successors(starts)
    angles = np.where(successors < 0, np.pi, compute_angles(directions, directions[:, successors]))
    lengths = np.linalg.norm(points[:, ends] - points[:, starts], axis=0)
    is_turn = angles > compute_flat_angles(
        np.minimum(lengths, lengths[successors]), coordinate_error
    )
    is_bent = is_turn & (angles < _TIP_ANGLE)
    if not is_bent.any():
        return result
    width = np.sort(np.ptp(points[:, starts], axis=1))[-2]
    for half_edges, is_closed in _list_chains(successors, np.flatnonzero(is_bent)):
        is_start = np.roll(is_turn[half_edges], 1)
        shift = -np.argmax(is_start)
        half_edges, is_start = np.roll(half_edges, shift), np.roll(is_start, shift)
        x = points[:, np.append(starts[half_edges], ends[half_edges[-1]])]
        chain = _Chain(
            x,
            is_start,
            is_closed,
            bool(is_interior[half_edges // 2].all()),
            width,
            coordinate_error,
        )
        for segments, model in chain.fit_models():
            pieces = np.full(len(chain.lengths), -1)
            pieces[segments] = np.arange(len(segments))
            pieces = pieces[chain.segments]
            result.assign_model(model, half_edges[pieces >= 0] // 2, pieces[pieces >= 0])
    return result


def _find_successors(starts: np.ndarray) -> np.ndarray:
    """The half-edge that continues each one, or -1 at an end or a junction."""
    numbers = np.arange(len(starts))
    ends, totals = starts[numbers ^ 1], np.bincount(starts, numbers).astype(int)
    return np.where(np.bincount(starts)[ends] == 2, totals[ends] - (numbers ^ 1), -1)


def _list_chains(successors: np.ndarray, seeds: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """The half-edges, in order, of each chain that holds a seed, and whether it is closed."""
    following, is_visited = successors.tolist(), np.zeros(len(successors) // 2, bool)

    def follow_chain(first: int) -> list[int]:
        chain = [first]
        while (current := following[chain[-1]]) not in (-1, first):
            chain.append(current)
        return chain

    for seed in seeds.tolist():
        if not is_visited[seed // 2]:
            chain = follow_chain(seed)
            is_closed = following[chain[-1]] == seed
            half_edges = np.array(chain if is_closed else follow_chain(chain[-1] ^ 1))
            is_visited[half_edges // 2] = True
            yield half_edges, is_closed


def _list_runs(mask: np.ndarray) -> list[np.ndarray]:
    """The indices of each run of True in a cyclic `mask`."""
    indices = np.roll(np.arange(len(mask)), -np.argmin(mask))
    parts = np.split(indices, np.flatnonzero(np.diff(mask[indices])) + 1)
    return [part for part in parts if mask[part[0]]]


@dataclass(frozen=True, eq=False)
class _Chain:
    """Edges between consecutive `points`; `is_start` marks those that start a segment.

    Arrays over vertices are cyclic. In an open chain, vertex 0 stands for both ends, as a corner.
    """

    points: np.ndarray
    is_start: np.ndarray
    is_closed: bool
    is_interior: bool
    part_width: float
    coordinate_error: float

    @cached_property
    def segments(self) -> np.ndarray:
        """The segment of each edge."""
        return np.cumsum(self.is_start) - 1

    @cached_property
    def vertices(self) -> np.ndarray:
        """(gdim, segments + 1)."""
        return self.points[:, np.append(self.is_start, True)]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.linalg.norm(np.diff(self.vertices), axis=0)

    @cached_property
    def edge_counts(self) -> np.ndarray:
        return np.bincount(self.segments)

    @cached_property
    def tangents(self) -> np.ndarray:
        return np.diff(self.vertices) / self.lengths

    @cached_property
    def angles(self) -> np.ndarray:
        """The change of direction at each vertex."""
        angles = compute_angles(np.roll(self.tangents, 1, axis=1), self.tangents)
        angles[0] = angles[0] if self.is_closed else np.pi
        return angles

    @cached_property
    def curvatures(self) -> np.ndarray:
        """Of the circle through each vertex and its neighbours."""
        steps = np.diff(self.vertices)
        spans = np.linalg.norm(steps + np.roll(steps, 1, axis=1), axis=0)
        return 2 * np.sin(self.angles) / np.where(spans > 0, spans, np.inf)

    @cached_property
    def is_graded(self) -> np.ndarray:
        """Whether the segments at each vertex are as alike as a mesher makes them on a curve."""
        ratios = np.log(self.lengths / np.roll(self.lengths, 1))
        has_more_edges = ratios * (self.edge_counts - np.roll(self.edge_counts, 1)) > 0
        return abs(ratios) < np.log(np.where(has_more_edges, _LINE_LENGTH_RATIO, _MAX_LENGTH_RATIO))

    @cached_property
    def flat_angles(self) -> np.ndarray:
        """The rounding error of each segment's direction, and the relative one of its length."""
        return compute_flat_angles(self.lengths, self.coordinate_error)

    @cached_property
    def tolerances(self) -> np.ndarray:
        """How far the ends of each segment may lie from an exact curve."""
        angles = np.minimum(self.angles, np.roll(self.angles, -1))
        rtol = np.minimum(FIT_RTOL, _QUADRATIC_GAP_FRACTION * angles**3)
        return rtol * self.lengths + ERROR_GAIN * self.coordinate_error

    def fit_models(self) -> Iterator[tuple[np.ndarray, ShapeModel]]:
        """Each curve, with its segments in order."""
        is_free = np.ones(len(self.lengths), bool)
        for segments in (*self._list_arcs(), *self._list_two_segment_arcs()):
            if is_free[segments].all():
                x = self._get_vertices(segments)
                circle = Circle.fit_points(x)
                if abs(circle.project_points(x) - x).max() <= self.tolerances[segments].max():
                    is_free[segments] = False
                    yield segments, circle
        for segments in self._list_smooth_runs(is_free):
            yield segments, self._fit_conic(segments) or self._fit_spline(segments)

    def _get_vertices(self, segments: np.ndarray) -> np.ndarray:
        return self.vertices[:, np.append(segments, segments[-1] + 1)]

    def _get_adjacent_segments(self, vertices: np.ndarray) -> np.ndarray:
        """The segments that meet at a run of `vertices`."""
        count = len(self.lengths)
        return vertices if len(vertices) == count else np.append(vertices[0] - 1, vertices) % count

    def _list_arcs(self) -> list[np.ndarray]:
        """Runs of three or more segments with concyclic vertices, the longest first."""
        is_candidate = self.is_graded & (self.angles < COARSE_ARC_ANGLE)
        # The tangent of a vertex's circle there, reflected in the chord, is that of the next.
        before, lengths = np.roll(self.tangents, 1, axis=1), self.lengths
        tangents = normalize_vectors(before * lengths + self.tangents * np.roll(lengths, 1))
        reflected = 2 * np.sum(tangents * self.tangents, axis=0) * self.tangents - tangents
        gaps = np.linalg.norm(reflected - np.roll(tangents, -1, axis=1), axis=0) * lengths
        is_linked = is_candidate & np.roll(is_candidate, -1) & (gaps <= self.tolerances)
        arcs = []
        for links in _list_runs(is_linked):
            vertices = np.append(links, links[-1] + 1)[: len(lengths)] % len(lengths)
            segments = self._get_adjacent_segments(vertices)
            # An isosceles trapezoid is concyclic, whatever curve it was taken from.
            is_trapezoid = len(segments) == 3 and self._is_uniform(segments[::2])
            if (self._is_uniform(segments) or not is_trapezoid) and self._is_arc(vertices):
                arcs.append(segments)
        return sorted(arcs, key=lambda s: (-len(s), -self.curvatures[s[1]]))

    def _list_two_segment_arcs(self) -> list[np.ndarray]:
        """Any three points are concyclic: an arc must be a tangent fillet, or evenly divided."""
        sines = self.curvatures / 2 * np.array([np.roll(self.lengths, 1), self.lengths])
        end_angles = np.array([np.roll(self.angles, 1), np.roll(self.angles, -1)])
        is_tangent = abs(np.arcsin(sines.clip(max=1)) - end_angles) < self.flat_angles
        is_candidate = self.is_graded & (self.angles < COARSE_ARC_ANGLE)
        is_fillet = is_candidate & is_tangent.any(axis=0)
        is_coarse = is_candidate & (self.angles > CORNER_ANGLE) & ~is_fillet
        runs = [*np.flatnonzero(is_fillet)[:, None]]
        runs += [run for run in np.flatnonzero(is_coarse)[:, None] if self._is_arc(run)]
        return [self._get_adjacent_segments(run) for run in runs]

    def _is_uniform(self, segments: np.ndarray) -> bool:
        return bool(
            np.ptp(self.lengths[segments]) <= (self.flat_angles * self.lengths)[segments].max()
        )

    def _is_arc(self, vertices: np.ndarray) -> bool:
        """Whether concyclic segments around these `vertices` may stand for an arc."""
        segments = self._get_adjacent_segments(vertices)
        if self.is_interior and len(segments) < _MIN_EVIDENT_SEGMENTS:
            return self._is_uniform(segments) and len(segments) == len(self.lengths)
        if self.angles[vertices].max() < CORNER_ANGLE:
            return True
        is_small = 2 / self.curvatures[vertices[0]] < _SMALL_ARC_RATIO * self.part_width
        is_octagon = abs(self.angles[vertices[0]] - np.pi / 4) < self.flat_angles[vertices[0]]
        counts = self.edge_counts[segments]
        is_bisected = len(segments) >= _MIN_EVIDENT_SEGMENTS and np.bitwise_count(counts[0]) == 1
        is_unsplit = (counts == (counts[0] if is_bisected else 1)).all()
        return bool(self._is_uniform(segments) and is_unsplit and (is_small or not is_octagon))

    def _list_smooth_runs(self, is_free: np.ndarray) -> Iterator[np.ndarray]:
        """Runs of the segments in the mask `is_free` that have no corner between them."""
        is_candidate = is_free & np.roll(is_free, 1) & self.is_graded
        is_smooth = is_candidate & (self.angles < CORNER_ANGLE)
        curvatures = 2 * self.angles / (self.lengths + np.roll(self.lengths, 1))
        neighbors = np.array([np.roll(curvatures * is_smooth, shift) for shift in (1, -1)])
        is_smooth |= is_candidate & neighbors.all(axis=0) & (self.angles < _TIP_ANGLE)
        is_kink = neighbors.any(axis=0) & (curvatures > _KINK_CURVATURE_RATIO * neighbors.max(0))
        is_single = (self.edge_counts == 1) & (not self.is_interior)
        for vertices in _list_runs(is_smooth & ~is_kink):
            if self._is_evident_curve(vertices):
                yield self._get_adjacent_segments(vertices)
                continue
            mask = np.isin(np.arange(len(is_free)), vertices) & is_single & np.roll(is_single, 1)
            yield from map(self._get_adjacent_segments, _list_runs(mask))

    def _is_evident_curve(self, vertices: np.ndarray) -> bool:
        """Whether a run is long, mostly turns one way, and was subdivided by bisection only."""
        segments = self._get_adjacent_segments(vertices)
        if len(segments) < _MIN_EVIDENT_SEGMENTS:
            return False
        turns = (self.tangents - np.roll(self.tangents, 1, axis=1))[:, vertices]
        convex_fraction = np.mean(np.sum(turns[:, 1:] * turns[:, :-1], axis=0) > 0)
        edges = np.flatnonzero(np.isin(self.segments, segments))
        sizes = np.linalg.norm(self.points[:, edges + 1] - self.points[:, edges], axis=0)
        steps = _MAX_SUBDIVISIONS * sizes / self.lengths[self.segments[edges]]
        is_dyadic = (
            abs(steps - np.rint(steps)).max() < _MAX_SUBDIVISIONS * self.flat_angles[segments].max()
        )
        return bool(convex_fraction >= _MIN_CONVEX_FRACTION and is_dyadic)

    def _fit_conic(self, segments: np.ndarray) -> Quadric | None:
        x = self._get_vertices(segments)
        if len(x) > 2 or (conic := Quadric.fit_points(x, self.coordinate_error)) is None:
            return None
        gaps = np.linalg.norm(conic.project_points(x, segments) - x, axis=0)
        return conic if gaps.max() <= self.tolerances[segments].max() else None

    def _fit_spline(self, segments: np.ndarray) -> Spline:
        """Interpolate by arc length, which is estimated from the curvatures at both ends."""
        from scipy.interpolate import make_interp_spline  # slow to import

        x, lengths = self._get_vertices(segments), self.lengths[segments]
        is_periodic = self.is_closed and len(segments) == len(self.lengths)
        is_periodic = is_periodic and segments[0] == 0 and self.angles[0] < CORNER_ANGLE
        inner = self.curvatures[segments[1:]]
        curvatures = np.pad(inner, 1, "edge")
        if is_periodic:
            curvatures[[0, -1]] = self.curvatures[0]
        half_angles = np.arcsin((lengths * (curvatures[1:] + curvatures[:-1]) / 4).clip(max=1))
        knots = np.append(0, np.cumsum(lengths / np.sinc(half_angles / np.pi)))
        degree = min(_SPLINE_DEGREES[0], len(segments))
        best, other = (
            make_interp_spline(knots, x.T, k, bc_type="periodic" if is_periodic else None)
            for k in (degree, min(_SPLINE_DEGREES[1], degree - 1))
        )
        return Spline(best, knots, Spline(other, knots))
