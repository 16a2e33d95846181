"""Observe and perturb a running simulation, to find errors that are the same in every rerun.

A fixed time step or an early stop cannot be seen in the results: they converge, to the solution
of another problem. `record_loops` acts on one rerun, in the calling thread.
"""

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

import numpy as np
import skfem

from ...monitoring import monitor_events
from .time_loop import LoopCounts, LoopKey, get_loop_key

_MAX_DEPTH = 3  # of containers and attributes, as in self.history[-1]
_MAX_ITEMS = 3  # from the end of a list; a third-order multistep method reads as many
_SNAPSHOT_COUNT = 3  # two changes give a rate
_CONSTANT_TYPES = skfem.Mesh, skfem.AbstractBasis, skfem.Element, ModuleType, type

type State = dict[tuple, np.ndarray]  # arrays by their variable, and their keys in it


@dataclass
class LoopRecord:
    """The `states` after a loop's last passes, and the `inner_loops` that ran in the last one.

    `originals` has each array of the `states` with its copy there.
    """

    states: list[State] = field(default_factory=list)
    inner_loops: set[LoopKey] = field(default_factory=set)
    originals: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)

    def remove_constants(self, changes: State, state: State) -> State:
        """Drop the `changes` of arrays in a later run's `state` that the function only reads.

        An array that both runs share outlives them: a global, or part of the basis. It may be
        perturbed only if the function overwrote it during this record.
        """
        written = [a for a, copy in self.originals if not np.array_equal(a, copy, equal_nan=True)]

        def is_constant(array: np.ndarray) -> bool:
            is_shared = any(np.may_share_memory(array, other) for other, _ in self.originals)
            return is_shared and not any(np.shares_memory(array, other) for other in written)

        return {
            p: change for p, change in changes.items() if p in state and not is_constant(state[p])
        }


class Perturbation(NamedTuple):
    """Add the `changes` after pass `pass_number` of a loop; `record` is its unperturbed run."""

    pass_number: int
    changes: State
    record: LoopRecord


@contextmanager
def record_loops(
    totals: LoopCounts, perturbations: Mapping[LoopKey, Perturbation] | None = None
) -> Iterator[dict[LoopKey, LoopRecord]]:
    """Record the loops that are expected to make `totals` passes.

    `perturbations` are removed after the next pass, or an exception, from the entries that are
    unchanged since, such as a stored output.
    """
    counts: Counter[LoopKey] = Counter()
    records = {key: LoopRecord() for key in totals}
    frames: dict[LoopKey, FrameType] = {}
    ends: dict[LoopKey, int] = {}
    finishing: set[LoopKey] = set()
    perturbed: dict[LoopKey, list] = {}

    def record_pass(code: CodeType, source: int, target: int) -> None:
        if target > source:
            return
        key = get_loop_key(code, target)
        for outer in finishing - {key}:
            records[outer].inner_loops.add(key)
        counts[key] += 1
        _restore_arrays(perturbed.pop(key, []))
        if key not in totals or not 0 <= (remaining := totals[key] - counts[key]) < _SNAPSHOT_COUNT:
            return
        frame = sys._getframe(2)
        if frames.setdefault(key, frame) is not frame:  # another call of the same function
            frames[key], records[key] = frame, LoopRecord()
        state = _read_state(frame)
        records[key].states.append(copies := _copy_state(state))
        records[key].originals += zip(state.values(), copies.values(), strict=True)
        if totals[key] == 1:
            ends[key] = source
        (finishing.add if remaining else finishing.discard)(key)
        perturbation = perturbations.get(key) if perturbations else None
        if perturbation and perturbation.pass_number == counts[key]:
            changes = perturbation.record.remove_constants(perturbation.changes, state)
            _perturb_arrays(state, changes, perturbed.setdefault(key, []))

    def record_exit(code: CodeType, _: int) -> None:
        """A loop that jumps back once, and then breaks, has its second state where it is left."""
        for key, end in list(ends.items()):
            if (frame := sys._getframe(2)) is frames[key]:
                records[key].states[1:] = [_copy_state(_read_state(frame))]
                if not key[2] <= frame.f_lasti <= end:
                    del ends[key]

    callbacks: dict[int, Callable] = {sys.monitoring.events.JUMP: record_pass}
    if 1 in totals.values():
        callbacks[sys.monitoring.events.LINE] = record_exit
    try:
        with monitor_events(callbacks):
            yield records
    finally:
        for arrays in perturbed.values():
            _restore_arrays(arrays)


def _read_state(frame: FrameType) -> State:
    names = frame.f_globals.keys() & frame.f_code.co_names
    variables = {name: frame.f_globals[name] for name in sorted(names)} | dict(frame.f_locals)
    return dict(_list_arrays(variables, ()))


def _copy_state(state: State) -> State:
    return {path: np.array(array) for path, array in state.items()}


def _list_arrays(value: object, path: tuple) -> Iterator[tuple[tuple, np.ndarray]]:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "fc" and value.size > 1 and value.flags.writeable:
            yield path, value
    elif len(path) < _MAX_DEPTH and not isinstance(value, _CONSTANT_TYPES):
        if isinstance(value, list | tuple | deque):
            items = {-i: value[-i] for i in range(1, min(len(value), _MAX_ITEMS) + 1)}
        else:
            items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for key, item in list(items.items()):
            yield from _list_arrays(item, (*path, key))


def _perturb_arrays(state: State, changes: State, perturbed: list[tuple[np.ndarray, ...]]) -> None:
    """Add the `changes` in place, and append each array with its old and new values."""
    for path, change in changes.items():
        array = np.asarray(state[path])
        if (array.shape, array.dtype) != (change.shape, change.dtype):
            continue
        if not any(np.shares_memory(array, other) for other, *_ in perturbed):
            perturbed.append((array, array.copy(), new := array + change))
            array[...] = new


def _restore_arrays(perturbed: list[tuple[np.ndarray, ...]]) -> None:
    for array, old, new in perturbed:
        np.copyto(array, old, where=array == new)
