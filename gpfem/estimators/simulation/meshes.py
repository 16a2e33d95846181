"""Refine the mesh, with steps that are small enough for it, until the rate in space is known."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...errors import EstimationError, TooCoarseError
from ..h_refinement.convergence import ConvergedLevels, UniformRefinementStep, compute_size_limit
from ..h_refinement.levels import LevelPair
from .column import Column
from .function import BASIS_REMEDY, Divisors
from .reruns import InstabilityError, compute_relative_change
from .roughness import compute_squared_jumps, measure_jump_ratio

# The fraction of the last change that further refinement adds is at least this: if the rate comes
# from three meshes; and if from two, where a first-order error (1) looks like any other (1/3).
_MIN_MEASURED_FACTOR, _MIN_INFERRED_FACTOR = 0.35, 0.6
_MAX_RATIO = 0.6  # of successive changes; a slower singularity hides most of its error
_ROUGH_RATIO = 0.45  # of squared jumps; above a re-entrant corner's 0.4, so it may be instability
_MAX_JUMP_RATIO = 0.55  # up to this, the jumps may stand in for a third mesh that is expensive
_CHEAP_UNKNOWNS = 20_000  # a third mesh of this size costs little more than Python's overhead
_MAX_REPEAT_UNKNOWNS = 400_000  # for a third or fourth mesh; more would take minutes
_MAX_WORK = 8192  # cells times steps of a third or later refinement, over those of the first run
_REPEAT_FLOOR = 1e-6  # of a field's variation; smaller changes are too near rounding for a rate
_MAX_STEP_HALVINGS = 6  # for one refinement; an explicit scheme of fourth order in space needs 4
_STEP_RTOL = 0.2  # a step suits a mesh if halving it alters the mesh's effect by less than this
# A change of over the first fraction of the variation that is followed by less than the second
# fraction of itself is faster than any element converges on a mesh so coarse.
_BRANCH_CHANGE, _BRANCH_RATIO = 0.25, 0.05
_UNCHANGED_RTOL = 1e-12  # of the solution; a smaller change is a rounding error


class MeshConvergence(NamedTuple):
    """The solutions after up to `level` refinements, all with these `divisors` of the steps."""

    levels: ConvergedLevels
    level: int
    divisors: Divisors


def refine_simulation(column: Column, divisors: Divisors) -> MeshConvergence:
    """Use two meshes; and more if that is cheap, or the solution is rough or changes much."""
    start = column.reruns.hierarchy.get_level(column.member, 0)
    max_unknowns, children, level = compute_size_limit(start), 2 ** start.mesh.dim(), 0
    while True:
        level, previous_divisors = level + 1, divisors
        divisors, jump_ratio = _find_stable_steps(column, level, divisors)
        step = _build_refinement_steps(column, level, divisors)
        fine_size = len(step.last.fine.u)
        if level > 1:
            _check_branch(step)
            is_done, ratio, floor = step.ratio <= _MAX_RATIO, step.ratio, _MIN_MEASURED_FACTOR
        else:
            _check_basis_is_used(column, step.last, divisors)
            # A step that had to shrink will have to shrink as much again.
            growth = max(np.divide(divisors, previous_divisors), default=1)
            is_cheap = children * fine_size * growth <= _CHEAP_UNKNOWNS
            is_affordable = children * fine_size <= _MAX_REPEAT_UNKNOWNS
            is_rough = jump_ratio > (_ROUGH_RATIO if is_affordable else _MAX_JUMP_RATIO)
            is_measurable = step.exceeds_fraction(_REPEAT_FLOOR).any()
            is_done = not (step.is_preasymptotic or (is_measurable and (is_cheap or is_rough)))
            ratio, floor = min(jump_ratio, _MAX_JUMP_RATIO), _MIN_INFERRED_FACTOR
        if is_done:
            levels = ConvergedLevels(step.whole, step.last, max(floor, ratio / (1 - ratio)))
            return MeshConvergence(levels, level, divisors)
        work = children ** (level + 1) * max(divisors, default=1)
        is_costly = children * fine_size > _MAX_REPEAT_UNKNOWNS or work > _MAX_WORK
        if fine_size > max_unknowns or (level > 1 and is_costly):
            change, variation, _ = step.sizes
            raise TooCoarseError(
                f"The result does not converge as the mesh is refined: the step to {fine_size:,} "
                f"unknowns still changes it by {change.sum() / variation.sum():.2g} of its "
                "variation. Start from a mesh that is finer, or graded towards any singularity. "
                "Check that each iteration converges to the same branch on every mesh. "
                f"{BASIS_REMEDY}"
            )


def measure_mesh_change(column: Column) -> np.ndarray:
    """Each field's change on the first refined mesh; zero if that run may be unstable."""
    with suppress(InstabilityError):
        pair = column.build_pair(0, 1, column.reruns.undivided)
        if measure_jump_ratio(pair) <= _ROUGH_RATIO:
            return column.compute_norms(pair.restriction @ pair.fine.u - pair.coarse.u)
    return column.compute_norms(0 * column.solution)


def _find_stable_steps(column: Column, level: int, divisors: Divisors) -> tuple[Divisors, float]:
    """Halve all steps until the run on this `level` is smooth, or no longer depends on them.

    Returns the divisors, and the ratio of the squared jumps on this level and the previous one.
    """
    previous, failure = None, None
    for _ in range(_MAX_STEP_HALVINGS + 1):
        try:
            pair = column.build_pair(level - 1, level, divisors)
        except InstabilityError as error:
            if not divisors:
                raise
            previous, failure = None, error
        else:
            jump_ratio, failure = measure_jump_ratio(pair), None
            if not divisors or jump_ratio <= _ROUGH_RATIO or _have_same_change(previous, pair):
                return divisors, jump_ratio
            previous = pair
        divisors = tuple(2 * divisor for divisor in divisors)
    if failure is not None:
        raise failure.__cause__ or failure
    raise EstimationError(
        f"The result does not converge on a refined mesh, even with steps {2**_MAX_STEP_HALVINGS} "
        "times smaller. Check that the scheme is stable."
    )


def _have_same_change(first: LevelPair | None, second: LevelPair) -> bool:
    """Whether refinement has the same effect in two pairs that differ in their steps."""
    if first is None:
        return False
    coarse = replace(second.coarse, u=second.coarse.u - first.coarse.u)
    fine = replace(second.fine, u=second.fine.u - first.fine.u)
    difference = replace(second, coarse=coarse, fine=fine)
    step = UniformRefinementStep(second, second)
    shift = UniformRefinementStep(difference, difference).sizes[0]
    return bool((shift <= _STEP_RTOL * step.sizes[0])[step.above_roundoff].all())


def _build_refinement_steps(
    column: Column, level: int, divisors: Divisors
) -> UniformRefinementStep:
    """The last refinement and the one before it."""
    last = column.build_pair(level - 1, level, divisors)
    if level == 1:
        return UniformRefinementStep(last, last)
    before = column.build_pair(level - 2, level - 1, divisors)
    last = replace(last, coarse=before.fine)
    whole = replace(column.build_pair(0, level, divisors), fine=last.fine)
    return UniformRefinementStep(whole, last, UniformRefinementStep(before, before))


def _check_branch(step: UniformRefinementStep) -> None:
    assert step.previous is not None
    is_large = step.previous.exceeds_fraction(_BRANCH_CHANGE)
    if (is_large & (step.sizes[0] < _BRANCH_RATIO * step.previous.sizes[0])).any():
        raise EstimationError(
            "simulate converges to another branch on a refined mesh: the result jumps, and then "
            "stays. Accept a starting guess and name it in warm_start=, or start from a finer mesh."
        )


def _check_basis_is_used(column: Column, pair: LevelPair, divisors: Divisors) -> None:
    """Refuse a function that solves on a basis of its own, and interpolates onto the given one."""
    coarse, fine = (column.reruns.get_solutions(k, divisors)[column.member] for k in (0, 1))
    is_unchanged = compute_relative_change((pair.prolongation @ coarse,), (fine,)) < _UNCHANGED_RTOL
    if is_unchanged and np.median(compute_squared_jumps(pair.coarse).sum(axis=0)) > 0:
        raise EstimationError(
            "simulate ignores its basis: on a refined mesh it returns the same function, with "
            f"the kinks of the first mesh. {BASIS_REMEDY}"
        )
