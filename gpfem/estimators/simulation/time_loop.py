"""Faults of a time loop that its results cannot show.

A loop with a fixed number of steps converges to its initial state as the step shrinks, at first
order, just as backward Euler converges to the solution. Only the iteration counts differ.
"""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType

from ...monitoring import monitor_events
from .tolerances import is_inner_solver, list_scipy_solvers

_TIME_STEP_NAME = re.compile(r"(.*_)?(dt|tau|delta_?t|time_?step|step|step_size)(_.*|\d*)", re.I)
_MIN_GROWTH = 1.25  # of a loop's iteration count for a step of 2/3 or 1/2 the size
_MAX_MISCOUNT = 3  # iterations, by which a count can miss twice the last through rounding
# Their loops search caches, and do not repeat from one run to the next.
_IGNORED_DIRECTORIES = tuple(
    f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("linalg", "solve")
)
_CALL_OFFSET = -1  # in the key that counts the calls of a solver, which may not iterate at all

type LoopKey = tuple[str, int, int, str]  # a function's file and line, an offset in it, its name
type LoopCounts = dict[LoopKey, int]


def is_time_step(name: str) -> bool:
    """Whether a variable's `name` is a usual one for a step in time or load."""
    return _TIME_STEP_NAME.fullmatch(name) is not None


def get_loop_key(code: CodeType, target: int) -> LoopKey:
    """Identify the loop that jumps back to the bytecode offset `target`."""
    return code.co_filename, code.co_firstlineno, target, code.co_name


def count_loop_iterations(counts: LoopCounts) -> AbstractContextManager[None]:
    """Count this thread's iterations of each Python loop, and its calls of SciPy's solvers."""

    def count_jump(code: CodeType, source: int, target: int) -> None:
        if target < source:
            key = get_loop_key(code, target)
            counts[key] = counts.get(key, 0) + 1

    def count_call(code: CodeType, offset: int) -> None:
        if not is_inner_solver(sys._getframe(2)):
            count_jump(code, offset, _CALL_OFFSET)

    events = sys.monitoring.events
    callbacks: dict[int, Callable] = {events.JUMP: count_jump, events.PY_START: count_call}
    return monitor_events(callbacks, {events.PY_START: list_scipy_solvers()})


def has_solver_call(counts: LoopCounts) -> bool:
    """Whether the run with these `counts` called an iterative solver or integrator of SciPy's."""
    return any(key[2] == _CALL_OFFSET for key in counts)


def find_growing_loops(runs: Sequence[LoopCounts]) -> dict[LoopKey, list[int]]:
    """The counts in all `runs`, whose steps decrease, of loops that grew between the last two."""
    keys = (key for key in runs[-1] if not key[0].startswith(_IGNORED_DIRECTORIES))
    counts = {key: [run.get(key, 0) for run in runs] for key in keys}
    return {key: count for key, count in counts.items() if count[-1] >= _MIN_GROWTH * count[-2]}


def has_fixed_step_count(runs: Sequence[LoopCounts]) -> bool:
    """Whether no loop grew between the last two `runs`, whose steps decrease."""
    return all(runs) and not find_growing_loops(runs)


def has_rounded_step_count(runs: Sequence[LoopCounts]) -> bool:
    """Whether a loop nearly doubled over three `runs` with halved steps, but none exactly."""
    growing = find_growing_loops(runs).values()
    is_near = (max(abs(b - 2 * a), abs(c - 2 * b)) <= _MAX_MISCOUNT for a, b, c in growing)
    return all(runs) and any(is_near) and not any(c - b == 2 * (b - a) for a, b, c in growing)
