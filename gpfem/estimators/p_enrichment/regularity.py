"""Regularity indicators: where the enriched space is itself too coarse, and how to refine it."""

from dataclasses import dataclass

import numpy as np
import skfem

from ...fem.space import Space
from ...linalg.precision import TINY
from ...linalg.scatter import TileFunction, find_touching_cells, sum_tiles
from ...meshes.partition import Layout
from ...meshes.refine import Refinement, grade, refine
from ...meshes.shapes import get_lagrange_shapes

# Fractions of the surplus energy that V⁺ may be expected to miss: by gradient jumps, and in all.
# Without refinement, coverage was measured to fail only from twice the first, or as the second
# nears 1.
_MAX_JUMP_FRACTION, _MAX_MISSED_FRACTION = 0.15, 0.75
# What V⁺ misses over the decay rate of the degrees: in general, and at a corner with one cell.
_DECAY_FACTOR, _CORNER_DECAY_FACTOR = 3, 15
_MIN_SINGULAR_JUMP = 0.4  # of the surplus at a vertex; a smooth solution's jumps stay below it
# A singular vertex has this multiple of the mean energy, or this fraction of the whole error's.
_OUTLIER_FACTOR, _OUTLIER_FRACTION = 30, 0.02
_GRADED_SIZE_RATIO = 30  # cells this much smaller than the mean belong to a graded mesh
_MIN_SURPLUS_FRACTION = (
    1 / 5
)  # of the error's energy; the least that fractions are measured against
_CHEAP_NODES, _CHEAP_MATRIX_ENTRIES = 30_000, 1e6  # below these, another round takes under a second
_MARKED_FRACTION = 0.8  # of what V⁺ misses, in the vertices that are refined
_LAYER_FRACTION = 0.1  # of the vertices; a boundary layer holds that within fewer
_MAX_MARKED_VERTICES, _MAX_MARKED_FRACTION = 2000, 1 / 50  # on a cheap mesh, and on any
_CUT_REFINEMENTS = {1: 5, 2: 2, 3: 1}  # by dimension, of cells in which the data jump
_GRADING_LEVELS = {1: 4, 2: 4, 3: 2}  # by dimension, towards an edge; twice these towards a point
# The smallest cell, relative to its coordinates and to the largest cell; keeps three digits.
_MIN_CELL_RTOL, _MIN_SIZE_RATIO = 1e-13, 1e-40


@dataclass(frozen=True, eq=False)
class RegularityIndicators:
    """Energies ∫|∇·|² around each vertex of V⁺'s mesh.

    Attributes
    ----------
    surplus
        Of the part of u⁺ that is of the highest degree.
    gradient_jumps
        Of the disagreement between the cells about the gradient of u⁺, up to `surplus`. Where it
        reaches that, the next degree would matter as much again.
    missed
        What V⁺ is expected to miss: the jumps, or more where the surplus approaches u⁺ itself.
    total
        Of all of the estimated error.
    sizes
        The size of the cells around each vertex.
    weighted_surplus
        `surplus`, weighted by the material: a stiff part has small gradients and much effect.
    """

    space: Space
    surplus: np.ndarray
    gradient_jumps: np.ndarray
    missed: np.ndarray
    total: float
    sizes: np.ndarray
    weighted_surplus: np.ndarray

    @classmethod
    def from_solution(
        cls, space: Space, prolonged_solution: np.ndarray, error: np.ndarray, k: np.ndarray
    ) -> RegularityIndicators:
        """Measure u⁺ = `prolonged_solution` + `error`, on cells of stiffness `k`."""
        t, corners, tiny = space.mesh.t, space.mesh.refdom.p, TINY
        u, weights, layout = (
            prolonged_solution + error,
            space.volumes / len(t),
            space.partition.vertices,
        )
        u = np.column_stack([u.real, u.imag]) if np.iscomplexobj(u) else u
        shape = space.mesh.gdim(), u.size // space.size
        cell_gradients, totals = {}, np.empty(t.shape[1])

        def compute_squares(gradients: np.ndarray) -> np.ndarray:
            return np.einsum("avfc,avfc->vc", gradients, gradients.conj()).real

        def sum_at_vertices(compute: TileFunction) -> np.ndarray:
            width = shape[0] * shape[1] * len(space.shapes) // 2
            return layout.sum_shared(sum_tiles(t, t.max() + 1, width, compute))

        def weight_fields(part: slice, _: np.ndarray) -> list:
            local, w = space.gather_local(error, part), weights[part]
            gradients = space.evaluate_gradients(space.gather_local(u, part), corners, part)
            cell_gradients[part] = gradients
            totals[part] = compute_squares(space.evaluate_gradients(local, corners, part)).sum(0)
            surplus = w * compute_squares(
                space.evaluate_gradients(space.compute_surplus(local), corners, part)
            )
            components = (w * gradients[axis, :, field] for axis, field in np.ndindex(shape))
            return [w, surplus, surplus * k[part], *components]

        def weight_deviations(part: slice, vertices: np.ndarray) -> list:
            deviations = cell_gradients[part] - means.take(vertices, 2).swapaxes(1, 2)
            return [weights[part] * compute_squares(deviations)]

        sums = sum_at_vertices(weight_fields)
        volume, (top_energy, weighted_surplus) = np.maximum(sums[0], tiny), sums[1:3].copy()
        means = (sums[3:] / volume).reshape(*shape, -1)
        spread = sum_at_vertices(weight_deviations)[0]
        solution_energy = spread + volume * np.einsum("afv,afv->v", means, means)
        decay = (top_energy / np.maximum(solution_energy, top_energy + tiny)) ** (
            1 / (space.shapes.degree - space.degree_increment)
        )
        # A corner with one cell has no neighbour to disagree with, so the decay rate decides.
        has_one_cell = (layout.sum_shared(np.bincount(t.ravel())) == 1) & (len(corners) > 1)
        jumps = np.where(
            has_one_cell,
            top_energy * np.minimum(_CORNER_DECAY_FACTOR * decay, 1),
            np.minimum(spread, top_energy),
        )
        missed = np.maximum(jumps, top_energy * np.minimum(_DECAY_FACTOR * decay, 1))
        return cls(
            space,
            top_energy,
            jumps,
            missed,
            space.partition.reduce_sum(totals @ weights),
            volume ** (1 / len(corners)),
            weighted_surplus,
        )

    def plan_refinement(
        self,
        known: np.ndarray,
        cut: np.ndarray | None,
        sharp: np.ndarray | bool,
        is_unconverged: bool,
    ) -> tuple[Refinement, np.ndarray, int]:
        """Refine unresolved and `cut` cells, and grade towards singular vertices, `known` and new.

        `sharp` is a mask of the vertices where the shape of the domain makes one likely.
        `is_unconverged` tells that the last refinement of unresolved cells changed ê greatly.

        Returns
        -------
        Refinement
            The identity, if V⁺ is good enough.
        (n,) array
            The singular vertices.
        int
            How often their cells were halved.
        """
        mesh, dim, candidates = (
            self.space.mesh,
            self.space.mesh.dim(),
            self._find_singularity_candidates(sharp),
        )
        partition, layout = self.space.partition, self.space.partition.vertices
        touched = mesh.t[:, find_touching_cells(mesh.t, candidates)]
        simplices, step = mesh.refdom.nnodes == dim + 1, Refinement.identity(mesh)
        if (marked := self._find_unresolved_vertices(touched, is_unconverged)) is not None:
            step = refine(mesh, marked[mesh.t].any(axis=0) if simplices else None)
        if (
            step.mesh is mesh
            and cut is None
            and not partition.reduce_any(len(known) + touched.size)
        ):
            return step, known, 0
        # Grading does not part two singular points in one cell. In 3D, they are on an edge.
        count = np.isin(mesh.t, known).sum(axis=0)
        has_two_points = count >= (2 if dim == 2 else len(mesh.t))
        if partition.reduce_any(has_two_points.any()):
            cut = has_two_points if cut is None else cut | has_two_points
        if cut is not None:
            for _ in range(_CUT_REFINEMENTS[dim] if simplices else 1):
                step = step.then(refine(step.mesh, cut[step.parents] if simplices else None))

        # Adjacent candidates are an edge, or surround a point: grade towards both.
        chains = touched[:, candidates[touched].sum(axis=0) > 1]
        heights = candidates * self.gradient_jumps / self.sizes**dim
        is_singular = (
            candidates
            & _find_local_maxima(heights, touched, layout)
            & (dim < 3 or self.gradient_jumps > _OUTLIER_FRACTION * self.total)
        )
        is_singular &= ~self._build_vertex_mask(mesh.t[:, count > 0])
        points, levels = np.union1d(known, np.flatnonzero(is_singular)), _GRADING_LEVELS[dim]
        edges = _add_edge_vertices(mesh, step, known) if dim == 3 else known
        adjacent_singular_vertices = np.flatnonzero(candidates & self._build_vertex_mask(chains))
        for old, new, times in (
            (adjacent_singular_vertices, adjacent_singular_vertices, levels),
            (points, edges, 2 * levels),
        ):
            # Cells must stay far above the rounding of their coordinates.
            floor = _MIN_CELL_RTOL * abs(mesh.p[:, old]).max(
                axis=0
            ) + _MIN_SIZE_RATIO * partition.reduce_max(self.sizes.max())
            times = min(times, int(np.log2(self.sizes[old] / floor).min(initial=2 * times) / 2))
            times = partition.reduce_min(times)
            if partition.reduce_any(len(old)) and times > 0:
                step = step.then(grade(step.mesh, np.union1d(old, new), times))
        return step, points, times

    def _build_vertex_mask(self, vertices: np.ndarray) -> np.ndarray:
        """A mask of the `vertices` that any rank lists."""
        mask = np.zeros(len(self.sizes), bool)
        mask[vertices] = True
        return self.space.partition.vertices.max_shared(mask)

    def _find_singularity_candidates(self, sharp: np.ndarray | bool) -> np.ndarray:
        """A mask of the vertices that look singular. At `sharp` ones, jumps of any size count."""
        t, has_jump = self.space.mesh.t, self.gradient_jumps > _MIN_SINGULAR_JUMP * self.surplus
        # A singularity pollutes far beyond its share of the energy, so it need only stand out.
        layout = self.space.partition.vertices
        total, mean = layout.compute_sum(self.surplus) + TINY, layout.compute_mean(self.surplus)
        threshold = min(_OUTLIER_FACTOR * mean, _OUTLIER_FRACTION * self.total)
        large = self.gradient_jumps > threshold
        large |= (
            self.weighted_surplus * self.gradient_jumps
            > threshold / total * layout.compute_sum(self.weighted_surplus) * self.surplus
        )
        # At the tip of a mesh that is already graded, little of its error is resolved.
        tips = self.sizes < layout.compute_mean(self.sizes) / _GRADED_SIZE_RATIO
        tips &= self.gradient_jumps > mean
        tips &= _find_local_maxima(self.gradient_jumps, t[:, find_touching_cells(t, tips)], layout)
        return has_jump & (large | tips | sharp)

    def _find_unresolved_vertices(
        self, excluded: np.ndarray, is_unconverged: bool
    ) -> np.ndarray | None:
        """A mask of the vertices that hold most of what V⁺ misses, if that is too much."""
        space, partition, layout = self.space, self.space.partition, self.space.partition.vertices
        is_included = ~self._build_vertex_mask(excluded)
        missed = is_included * self.missed
        jump_sum, missed_sum = map(layout.compute_sum, (is_included * self.gradient_jumps, missed))
        scale = max(layout.compute_sum(self.surplus), _MIN_SURPLUS_FRACTION * self.total)
        entry_count = space.cell_count * space.cell_entry_count
        is_cheap = space.node_count < _CHEAP_NODES and entry_count < _CHEAP_MATRIX_ENTRIES
        is_preasymptotic = (
            jump_sum > _MAX_JUMP_FRACTION * scale or missed_sum > _MAX_MISSED_FRACTION * scale
        )
        is_unresolved = (
            (is_preasymptotic or is_unconverged) and is_cheap
        ) or jump_sum > 2 * _MAX_JUMP_FRACTION * scale
        if not is_unresolved and missed_sum <= scale / 2:
            return None
        owned, vertex_count = layout.select_owned(missed), layout.count_items(len(missed))
        threshold = partition.find_threshold(owned, owned, _MARKED_FRACTION * missed_sum)
        # A layer along the boundary has no gradient jumps, but holds what is missed in few
        # vertices.
        is_layer = layout.compute_sum(missed > threshold) <= _LAYER_FRACTION * vertex_count
        if not (is_unresolved or is_layer):
            return None
        max_count = max(_MAX_MARKED_VERTICES * is_cheap, int(_MAX_MARKED_FRACTION * vertex_count))
        limit = partition.find_threshold(owned, np.ones(len(owned)), max_count + 1)
        return missed >= max(threshold, limit)


def _add_edge_vertices(mesh: skfem.Mesh, step: Refinement, vertices: np.ndarray) -> np.ndarray:
    """The `vertices` of the `mesh`, and those that the `step` has put on edges between them."""
    marks = np.isin(mesh.t, vertices)[:, step.parents]
    near = np.flatnonzero(marks.any(axis=0))
    shapes, corners = get_lagrange_shapes(mesh.refdom, 1), step.corners[..., near].swapaxes(0, 1)
    weights = np.array([(shapes.evaluate_values(X) * marks[:, near]).sum(axis=0) for X in corners])
    return np.unique(step.mesh.t[:, near][weights > 1 - 1e-9])


def _find_local_maxima(values: np.ndarray, t: np.ndarray, layout: Layout) -> np.ndarray:
    """A mask of the vertices that no neighbour in the cells `t` exceeds."""
    around = np.full(len(values), -np.inf)
    np.maximum.at(around, t.ravel(), np.tile(values[t].max(axis=0), len(t)))
    return values >= layout.max_shared(around)
