"""Halve a step on the user's mesh until the order of convergence is known, and extrapolate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...errors import EstimationError
from ...linalg.precision import TINY
from .column import Column
from .reruns import compute_relative_change
from .time_loop import LoopCounts, has_fixed_step_count, has_rounded_step_count, is_time_step

_MAX_HALVINGS = 7  # then the reruns have cost 255 times the first run
_MAX_RATIO = 0.75  # of successive changes, that still counts as convergence
_ORDER_ATOL = 0.3  # an order is confirmed by an integer or by the previous order within this
_MAX_MISFIT = 0.15  # of the error: what the last change has beside a multiple of the previous one
_CLEAR_MISFIT = 0.15  # of the last change; a wrong order, 1 for 2 or 2 for 1, gives over 0.4
_NEGLIGIBLE_REMAINDER = 0.05  # of the error; then the order does not matter
_ROUNDOFF_FLOOR = 1e-10  # of the solution; smaller changes are accumulated rounding errors
_MESH_FLOOR = 0.02  # of the mesh's error; smaller changes may be as irregular as a solver's stops
_BLOW_UP_FACTOR = 100  # an error of this many times the solution comes from an unstable run


class StepError(NamedTuple):
    """The error due to one step, as DOFs of the user's basis.

    Attributes
    ----------
    estimate, uncertainty
        The limit less the user's solution; and the size of what the extrapolation neglects.
    divisor
        Of the step from which on the convergence is regular.
    """

    estimate: np.ndarray
    uncertainty: np.ndarray
    divisor: int


def estimate_step_error(
    column: Column, index: int, measure_mesh_change: Callable[[], np.ndarray]
) -> StepError:
    """Richardson's extrapolation for the step with this `index`, field by field.

    `measure_mesh_change` gives each field's change on a refined mesh.
    """
    reruns, name = column.reruns, list(column.reruns.function.steps)[index]
    if reruns.is_expensive and (error := _extrapolate_from_thirds(column, index, name)):
        return error
    # The first of these refuses a function that is not repeatable.
    runs = [reruns.get_run(0, reruns.divide_step(index, 2**k)) for k in range(3)]
    counts = [run.loop_counts for run in runs]
    is_changed = any(compute_relative_change(run.solutions, runs[0].solutions) for run in runs[1:])
    # A run that reaches a steady state takes more steps to the same result.
    if not is_changed and (has_fixed_step_count(counts) or not all(counts)):
        raise EstimationError(
            f"simulate ignores its step {name}=: half and a quarter of it give the same result. "
            "Use that keyword in place of any fixed step, or remove it from steps=."
        )
    sequence, orders = [column.get_solution(0, reruns.divide_step(index, k)) for k in (1, 2)], None
    for halvings in range(2, _MAX_HALVINGS + 1):
        sequence.append(column.get_solution(0, reruns.divide_step(index, 2**halvings)))
        previous, last = np.diff(sequence[-3:], axis=0)
        sizes = np.maximum([column.compute_norms(d) for d in (previous, last)], np.sqrt(TINY))
        ratios = sizes[1] / sizes[0]
        slopes = (column.compute_products(previous, last) / sizes[0] ** 2).clip(0, _MAX_RATIO)
        remainder = (slopes / (1 - slopes))[column.field_indices] * last
        estimate = sequence[-1] + remainder - sequence[0]
        misfit = last - slopes[column.field_indices] * previous
        errors, scales = column.compute_norms(estimate), column.compute_norms(sequence[-1])

        expected = np.maximum(np.round(-np.log2(ratios)), 1)
        candidates, orders = [expected, expected if orders is None else orders], -np.log2(ratios)
        is_regular = (abs(orders - candidates).min(axis=0) <= _ORDER_ATOL) & (
            column.compute_norms(misfit) <= _MAX_MISFIT * errors
        )
        is_complete = sizes[1] <= _NEGLIGIBLE_REMAINDER * (1 - ratios) * errors
        is_converged = (ratios <= _MAX_RATIO) & (is_regular | is_complete)
        largest = np.max([errors, *sizes], axis=0)
        is_rounding = largest <= np.maximum(_ROUNDOFF_FLOOR * scales, np.sqrt(TINY))
        if halvings == 2 and is_time_step(name) and not is_rounding.all():
            _check_end_time(name, counts, bool((is_regular | is_rounding).all()))
        is_done = is_converged | is_rounding
        if is_done.all() or (is_done | (largest <= _MESH_FLOOR * measure_mesh_change())).all():
            if (is_converged & (errors > _BLOW_UP_FACTOR * scales)).all():
                raise EstimationError(
                    f"simulate is unstable with the given {name}=: its result is over "
                    f"{_BLOW_UP_FACTOR} times as large as with smaller steps. Reduce {name}."
                )
            uncertainty = np.where(is_regular[column.field_indices], misfit, last)
            return StepError(estimate, uncertainty, 2 ** (halvings - 2))
    raise EstimationError(
        f"The result does not converge as {name} is divided by up to {2**_MAX_HALVINGS}: the last "
        f"change is {ratios[~is_done].max():.2g} times the previous one. Check that simulate "
        f"always ends at the same time, and that {name} is a step that tends to zero."
    )


def _extrapolate_from_thirds(column: Column, index: int, name: str) -> StepError | None:
    """The error from a half and a third of the step, if they clearly show first or second order.

    That saves a quarter of the step, and the repeated run: an unrepeatable result shows no order.
    """
    divisors = [column.reruns.divide_step(index, k) for k in (1, 2, 3)]
    sequence = [column.get_solution(0, each) for each in divisors]
    counts = [column.reruns.get_run(0, each).loop_counts for each in divisors[1:]]
    if is_time_step(name) and has_fixed_step_count(counts):
        return None
    (previous, last), fields = np.diff(sequence, axis=0), column.field_indices
    is_first_order = column.compute_norms(last) > column.compute_norms(previous) / 4
    half, third = (np.where(is_first_order, 1 / k, 1 / k**2)[fields] for k in (2, 3))
    misfit = last - (half - third) / (1 - half) * previous
    if not (column.compute_norms(misfit) < _CLEAR_MISFIT * column.compute_norms(last)).all():
        return None
    factor = third / (half - third)
    return StepError(previous + (1 + factor) * last, 2 * factor * misfit, 1)


def _check_end_time(name: str, loop_counts: list[LoopCounts], is_regular: bool) -> None:
    remedy = f"Take round(T / {name}) steps, with a {name} that divides the end time T."
    if has_fixed_step_count(loop_counts):
        raise EstimationError(
            f"simulate ends at a different time when {name} changes: it takes the same number of "
            f"steps. {remedy}"
        )
    if not is_regular and has_rounded_step_count(loop_counts):
        raise EstimationError(
            f"simulate ends at a different time when {name} changes: halving {name} does not "
            f"exactly double the number of steps. {remedy}"
        )
