"""Refine until the difference between two levels determines the error of the finer one."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...errors import EstimationError, TooCoarseError
from ...fem.tabulation import estimate_assembly_bytes
from ...linalg.precision import TINY
from ...meshes.refine import Refinement, grade, refine
from ...meshes.split import is_simplex
from ...problems.form import OTHER_CONSTRAINTS
from ..base import CONVERGENCE_RTOL, MAX_RELATIVE_CHANGE
from .contrast import estimate_resistivities, find_hidden_cross_points
from .levels import LevelPair, MeshLevel

logger = logging.getLogger(__name__)

# Halving the cells leaves 1 / (2ᑫ - 1) times what it removes, for a rate q. With this factor, the
# std is 0.87 times the error at q = 1, and 1.3 times at q = 2.
_EXTRAPOLATION_FACTOR = 0.75
# Changes of a field over its variation: above the first it is not resolved beside another field,
# above the second not at all; and below the last three it is negligible for each purpose.
_LARGE_CHANGE, _UNRESOLVED_CHANGE = 0.15, 0.4
_RATE_FLOOR, _REPEAT_FLOOR, _ROUNDOFF_FLOOR = 1e-4, 1e-5, 1e-7
_ROUNDING_MARGIN = 30  # a change below this multiple of the rounding error is a rounding error
_MAX_RATIO = 0.75  # of successive changes, that still counts as convergence
_BREAKDOWN_RATIO = 2  # of successive changes: rounding errors on small cells have taken over
_CHEAP_UNKNOWNS = 20_000  # a solve of this size takes a fraction of a second
_MAX_REPEAT_UNKNOWNS = 400_000  # for a third uniform level; more would take minutes
_MAX_LOCAL_GROWTH = 4  # of the unknowns by local refinement, unless the change is still large
_MAX_UNKNOWNS = {1: 4_000_000, 2: 4_000_000, 3: 800_000}  # by dimension, for a direct solve
_MEMORY = 8_000_000_000  # bytes, for assembly
_MAX_ROUNDS = 12  # each grades by up to 4 levels; more would pass the precision of coordinates
# A cell is a singularity candidate if its energy exceeds the mean by the first factor, which is
# lowered towards the second on meshes with few cells, and its neighbours' by the third.
_PEAK_FACTOR, _MIN_PEAK_FACTOR, _NEIGHBOUR_FACTOR = 8, 4, 1.45
_PEAK_FRACTION = 0.05  # of the total energy; a cell with more is a candidate on any mesh
# An irregular mesh has candidates too. They count if one exceeds the mean by this factor or has
# this fraction of the energy, or if all together have the last.
_TALL_FACTOR, _TALL_FRACTION, _JOINT_FRACTION = 50, 0.02, 0.25
_MAX_SINGULAR_VERTICES = 20  # graded in one round; bounds the size of the next mesh
_MAX_ISOLATED_VERTICES = 12  # among more, weak singularities hide others that converge slowly
_GRADING_LEVELS = {1: 4, 2: 4, 3: 2}  # by dimension, in one round
_CROSS_POINT_LEVELS = 24  # at once; leaves a quarter of the error at a contrast of 1000
_MIN_CELL_RTOL = 1e-10  # the smallest cell over its coordinates; keeps six digits of its shape

type Solver = Callable[[MeshLevel, Refinement], MeshLevel]


@dataclass(frozen=True, eq=False)
class UniformRefinementStep:
    """One round: a level and its halved cells, which `whole` pairs with the first level.

    `previous` is the previous round. Sizes are arrays with an entry for each field.
    """

    whole: LevelPair
    last: LevelPair
    previous: UniformRefinementStep | None = None

    @cached_property
    def sizes(self) -> np.ndarray:
        """The change of each field, its variation and its rounding, (3, fields).

        They integrate local sizes, not their squares: a pressure or a flux may be too singular.
        """
        pair, out = self.last, []
        fine, volumes = pair.fine, pair.fine.space.volumes
        for table, change in zip(fine.tables, pair.compute_differences(pair.coarse.u), strict=True):
            u = table.evaluate_field(fine.u)
            fields = (
                change,
                u - volumes @ fine.compute_means(u) / volumes.sum(),
                table.evaluate_field(fine.rounding),
            )
            out.append(
                [volumes @ np.sqrt(fine.compute_mean_squares(f).sum(axis=1)) for f in fields]
            )
        return np.transpose(out)

    def exceeds_fraction(self, fraction: float) -> np.ndarray:
        """Whether the change is above this fraction of the variation, and above rounding."""
        change, variation, rounding = self.sizes
        return change > np.maximum(fraction * variation, _ROUNDING_MARGIN * rounding)

    @property
    def above_roundoff(self) -> np.ndarray:
        return self.exceeds_fraction(_ROUNDOFF_FLOOR)

    @property
    def is_repeated(self) -> bool:
        """Whether this halves the very cells that the previous round made."""
        return self.previous is not None and self.last.coarse is self.previous.last.fine

    @property
    def ratio(self) -> float:
        """The slowest shrinking of a change. Where digits are known, rounding may take over."""
        if self.previous is None:
            return 0.0
        ratios = self.sizes[0] / np.maximum(self.previous.sizes[0], TINY)
        return ratios[
            self.exceeds_fraction(_RATE_FLOOR if self.is_repeated else _ROUNDOFF_FLOOR)
        ].max(initial=0)

    @property
    def extrapolation_factor(self) -> float:
        """The fraction of the last change that is still to come."""
        ratio = self.ratio if self.is_repeated else 0
        return max(_EXTRAPOLATION_FACTOR, ratio / (1 - ratio))

    @property
    def is_preasymptotic(self) -> bool:
        """Whether the change says too little about the error that is left."""
        if self.previous is not None:
            return self.is_repeated and self.ratio > _MAX_RATIO
        # A field may tend to zero beside others that are resolved, as a pressure can.
        vanishing = self.exceeds_fraction(1) & ~self.exceeds_fraction(_LARGE_CHANGE).all()
        return bool((self.exceeds_fraction(_UNRESOLVED_CHANGE) & ~vanishing).any())

    @property
    def relative_change(self) -> float:
        """How far this round shifted the averages on the first cells, over the estimated error."""
        if self.previous is None:
            return np.inf
        volumes, pair = self.whole.coarse.space.volumes, self.whole
        means = zip(self._means, self.previous._means, strict=True)
        shift = np.array([volumes @ abs(new - old).sum(axis=1) for new, old in means])
        errors = (
            pair.fine.compute_mean_squares(e).sum(axis=1)
            for e in pair.compute_differences(pair.coarse.u)
        )
        error = np.array([pair.fine.space.volumes @ np.sqrt(squares) for squares in errors])
        return (shift[self.above_roundoff] / error[self.above_roundoff]).max(initial=0)

    @cached_property
    def _means(self) -> list[np.ndarray]:
        fine = self.last.fine
        return [
            self.whole.average_on_parents(fine.compute_means(table.evaluate_field(fine.u)))
            for table in fine.tables
        ]


class ConvergedLevels(NamedTuple):
    """What is kept of the last `UniformRefinementStep`.

    With many singularities, `grading_shift` is what grading changed in the user's DOFs, (N,).
    """

    whole: LevelPair
    last: LevelPair
    extrapolation_factor: float
    grading_shift: np.ndarray | None = None


def compute_size_limit(start: MeshLevel) -> int:
    """The most unknowns of a level that may be refined uniformly. Refuses a larger `start`."""
    dim = start.mesh.dim()
    fitting_memory = len(start.u) * _MEMORY // estimate_assembly_bytes(start.basis)
    max_unknowns = min(_MAX_UNKNOWNS[dim], fitting_memory) // 2**dim
    if len(start.u) > max_unknowns:
        raise EstimationError(
            f"Error bars for this problem take a direct solve with {2**dim} times its "
            f"{len(start.u):,} unknowns. Use a mesh with at most {max_unknowns:,}, or a lower "
            "intorder."
        )
    return max_unknowns


def refine_until_converged(start: MeshLevel, solve: Solver) -> ConvergedLevels:
    """Refine uniformly; again if that is cheap or not enough; and locally at singularities."""
    dim = start.mesh.dim()
    max_unknowns = compute_size_limit(start)

    def refine_uniformly(
        base: MeshLevel, path: Refinement | None, previous: UniformRefinementStep | None
    ) -> UniformRefinementStep:
        step = refine(base.mesh)
        logger.info("Solving on a refined mesh of %d cells", step.mesh.nelements)
        last = LevelPair(base, solve(base, step), step)
        return UniformRefinementStep(
            LevelPair(start, last.fine, path.then(step)) if path else last, last, previous
        )

    current, path, singular_vertices = (
        refine_uniformly(start, None, None),
        Refinement.identity(start.mesh),
        np.zeros(0, int),
    )
    first = current
    hidden = find_hidden_cross_points(start) if is_simplex(start.mesh.refdom) else np.zeros(0, int)

    def keep_levels() -> ConvergedLevels:
        shift = None
        if len(singular_vertices) > _MAX_ISOLATED_VERTICES or len(hidden):
            shift = current.whole.coarse_error - first.whole.coarse_error
        return ConvergedLevels(current.whole, current.last, current.extrapolation_factor, shift)

    if not current.last.has_same_constraints():
        raise EstimationError(OTHER_CONSTRAINTS)
    is_cheap = (
        len(current.last.fine.u) * 2**dim <= _CHEAP_UNKNOWNS
        and current.exceeds_fraction(_REPEAT_FLOOR).any()
    )
    if len(hidden):
        logger.info("Grading towards %d points where conductors touch", len(hidden))
        path = grade(start.mesh, hidden, min(_CROSS_POINT_LEVELS, _count_usable_levels(start)))
        current = refine_uniformly(solve(start, path), path, current)
        singular_vertices, is_cheap = hidden, False
    for _ in range(_MAX_ROUNDS):
        base, fine = current.last.coarse, current.last.fine
        if not (is_cheap or current.is_preasymptotic):
            (cells, found), change = (
                _find_singularity_candidates(current.last, current.above_roundoff),
                current.relative_change,
            )
            is_converged = change <= CONVERGENCE_RTOL and not current.is_repeated
            if is_converged or not (
                cells.any() or (len(singular_vertices) and change > MAX_RELATIVE_CHANGE)
            ):
                return keep_levels()
            singular_vertices = np.union1d(singular_vertices, found)
            step = _refine_locally(base, cells, singular_vertices)
            if step is not None:
                size = len(base.u) * step.mesh.nelements / base.mesh.nelements
                if (
                    size > min(max_unknowns, _MAX_LOCAL_GROWTH * len(start.u) + _CHEAP_UNKNOWNS)
                    and change <= MAX_RELATIVE_CHANGE
                ):
                    return keep_levels()
                # Elements that are built in global coordinates break down on small cells.
                with suppress(np.linalg.LinAlgError):
                    new = size <= max_unknowns and refine_uniformly(
                        solve(base, step), path.then(step), current
                    )
                    if new and new.ratio < _BREAKDOWN_RATIO:
                        current, path = new, path.then(step)
                        continue
            if current.is_repeated:  # the measured ratio must suffice
                return keep_levels()
        if len(fine.u) > max_unknowns or (
            current.previous and len(fine.u) * 2**dim > _MAX_REPEAT_UNKNOWNS
        ):
            break
        path, is_cheap = current.whole.refinement, False
        current = refine_uniformly(fine, path, current)
    raise TooCoarseError(
        "There are no error bars: the solution did not converge within the size limit. "
        "Refine the mesh, and check that the problem is well posed and the element stable for "
        "it. At a singularity use triangles or tetrahedra, which can be refined locally."
    )


def _find_singularity_candidates(
    pair: LevelPair, above_roundoff: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the coarse cells whose surplus is outlying, and the vertices of its maxima."""
    t = pair.coarse.mesh.t
    counts = np.maximum(np.bincount(t.ravel()), 1)

    def average_at_vertices(values: np.ndarray) -> np.ndarray:
        return np.bincount(t.ravel(), np.tile(values, len(t))) / counts

    cells, heights = np.zeros(t.shape[1], bool), np.zeros(len(counts))
    for energy in _list_cell_energies(pair, above_roundoff):
        energy /= max(energy.mean(), TINY)
        around = average_at_vertices(average_at_vertices(energy)[t].mean(axis=0))[t].mean(axis=0)
        candidates = (
            energy > min(_PEAK_FACTOR, max(_MIN_PEAK_FACTOR, _PEAK_FRACTION * len(energy)))
        ) & (energy > _NEIGHBOUR_FACTOR * around)
        if energy.max() < min(_TALL_FACTOR, _TALL_FRACTION * len(energy)) and energy[
            candidates
        ].sum() < _JOINT_FRACTION * len(energy):
            continue
        cells |= candidates
        heights = np.maximum(heights, average_at_vertices(energy * candidates))
    highest = np.zeros(len(heights))
    np.maximum.at(highest, t[:, cells].ravel(), np.tile(heights[t[:, cells]].max(axis=0), len(t)))
    singular_vertices = np.flatnonzero((heights >= highest) & (heights > 0))
    return cells, singular_vertices[
        np.argsort(-heights[singular_vertices], kind="stable")[:_MAX_SINGULAR_VERTICES]
    ]


def _list_cell_energies(pair: LevelPair, above_roundoff: np.ndarray) -> Iterator[np.ndarray]:
    """Each field's surplus on the coarse cells, scaled as in H1; for a flux, also by its matrix.

    A flux is small in a poor conductor, but its singularities there pollute the potential most.
    """
    level, volumes = pair.coarse, pair.coarse.space.volumes
    for field in np.flatnonzero(above_roundoff):
        table, surplus = level.tables[field], pair.surplus_squares[field].sum(axis=1)
        energy = surplus * volumes ** (1 - 2 / level.mesh.dim())
        yield energy.copy()
        if (resistivities := estimate_resistivities(level, table)) is not None:
            yield energy * resistivities


def _refine_locally(
    level: MeshLevel, cells: np.ndarray, singular_vertices: np.ndarray
) -> Refinement | None:
    """Refine `cells` and grade towards `singular_vertices`, on simplices."""
    mesh, dim = level.mesh, level.mesh.dim()
    if not is_simplex(mesh.refdom):  # graded boxes are skewed, and lose the coarse functions
        return None
    step = refine(mesh, cells)
    levels = min(_GRADING_LEVELS[dim], _count_usable_levels(level))
    return step.then(grade(step.mesh, singular_vertices, levels))


def _count_usable_levels(level: MeshLevel) -> int:
    """How often the smallest cell can be halved and stay far above its coordinates' rounding."""
    width = level.space.volumes.min() ** (1 / level.mesh.dim())
    return int(np.log2(width / (_MIN_CELL_RTOL * abs(level.mesh.p).max())))
