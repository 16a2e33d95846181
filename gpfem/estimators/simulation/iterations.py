"""The error of loops that no rerun refines: a fixed time step, or an iteration that stops early.

Such a loop makes no more passes when the steps shrink. Its arrays are moved towards the limit of
their last changes before its last pass, and the result's response estimates what further passes
would change. There is none for a converged iteration, or for load steps that each converge.
"""

import os
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...fem.types import Basis
from .function import Divisors, Run, SimulationFunction, Solutions
from .probing import LoopRecord, Perturbation, State, record_loops
from .time_loop import LoopCounts, LoopKey

_MIN_MESH_GROWTH = 1.7  # of a loop's passes when cells are halved, if its step is tied to theirs
_MAX_RATIO = 0.99  # of successive changes; a time loop counts as a hundred passes from its limit
_MAX_PERTURBATION = 1.5  # of the last change; a larger one could make an inner iteration diverge
_HISTORY_FRACTION = 0.1  # of a state in a preallocated array: the size of a typical step
_NEGLIGIBLE_RTOL = 1e-9  # of the result; a smaller response is a rounding error
_COUPLING_RTOL = 1e-5  # of a perturbation; a smaller response of other entries is no coupling
_LIBRARY_DIRECTORIES = tuple(
    f"{directory}{os.sep}"
    for directory in (Path(__file__).parents[2], *map(sysconfig.get_path, ("stdlib", "purelib")))
)


class IterationError(NamedTuple):
    """The estimated `changes` of the result, if the `loop` went on.

    `pass_effect` is the norm of the change that one pass of the loop makes to the result.
    """

    changes: Solutions
    loop: LoopKey
    pass_effect: float


@dataclass(frozen=True, eq=False)
class LoopAnalysis:
    """Repeats the `baseline` run of the `function`, with these `bases`, `divisors` and `guess`.

    Attributes
    ----------
    step_loops, fine_counts
        The loops that make more passes with smaller steps, and the passes on a refined mesh.
    """

    function: SimulationFunction
    bases: tuple[Basis, ...]
    divisors: Divisors
    guess: Solutions | None
    baseline: Run
    step_loops: set[LoopKey]
    fine_counts: LoopCounts

    def list_errors(self) -> Iterator[IterationError]:
        """One for each loop of the user's that has not converged."""
        counts = self.baseline.loop_counts
        user_loops = {key for key in counts if self._is_in_user_code(key)}
        totals = {key: counts[key] for key in sorted(user_loops - self.step_loops)}
        if not totals:
            return
        refined = {
            key for key in user_loops if key in self.step_loops or self._grows_with_mesh(key)
        }
        for key, record in self._run_with(record_loops(totals))[1].items():
            # A loop over output times leaves the stepping to an inner one.
            has_integrator = any(inner[3] == "solve_ivp" for inner in record.inner_loops)
            if record.inner_loops & refined - {key} or has_integrator:
                continue
            if error := self._estimate_remainder(key, record, *_measure_last_change(record.states)):
                yield error

    @property
    def has_time_loop(self) -> bool:
        """Whether a loop of the user's makes more passes with smaller steps."""
        return any(self._is_in_user_code(key) for key in self.step_loops)

    def _estimate_remainder(
        self, key: LoopKey, record: LoopRecord, last: State, ratio: float
    ) -> IterationError | None:
        """From the `last` change of the loop's arrays, and its `ratio` to the one before."""
        if not last:
            return None
        total, distance = self.baseline.loop_counts[key], 1 / (1 - ratio)
        factor = min(distance, _MAX_PERTURBATION)
        changes, _, run = self._perturb_loop(
            key, record, max(total - 1, 1), _scale_state(last, factor)
        )
        if run.loop_counts.get(key) != total:  # it stops at a tolerance
            remaining = distance - 1 if len(record.states) > 2 else 1
            changes = self._perturb_loop(key, record, total, _scale_state(last, remaining))[0]
        elif self._grows_with_mesh(key):
            return None
        else:
            changes = tuple(distance / factor * change for change in changes)
        pairs = zip(changes, self.baseline.solutions, strict=True)
        if all(abs(change).max() <= _NEGLIGIBLE_RTOL * abs(u).max() for change, u in pairs):
            return None
        is_coupled, sums = self._trace_perturbation(key, record, last)
        if sums:  # such as a load that grows by increments: it is data, and no state
            others = {path: change for path, change in last.items() if path not in sums}
            return self._estimate_remainder(key, record, others, ratio)
        norm = float(np.linalg.norm([np.linalg.norm(change) for change in changes]))
        return IterationError(changes, key, norm / distance) if is_coupled else None

    def _trace_perturbation(
        self, key: LoopKey, record: LoopRecord, last: State
    ) -> tuple[bool, set[tuple]]:
        """Perturb half of the entries before the last pass.

        Returns whether that spreads to the other half, as a solver makes it; and the arrays that
        keep it unchanged, because the loop only adds other data to them.
        """
        masks = {path: _build_half_mask(change) for path, change in last.items()}
        half = {path: masks[path] * change for path, change in last.items()}
        total = self.baseline.loop_counts[key]
        _, records, run = self._perturb_loop(key, record, max(total - 1, 1), half)
        if run.loop_counts.get(key) != total:
            return True, set()
        old, new, is_coupled, sums = record.states[-1], records[key].states[-1], False, set()
        for path, change in last.items():
            if path in new and new[path].shape == change.shape:
                response, size = new[path] - old[path], abs(change).max()
                is_coupled |= abs(~masks[path] * response).max() > _COUPLING_RTOL * size
                if half[path].any() and abs(response - half[path]).max() < _NEGLIGIBLE_RTOL * size:
                    sums.add(path)
        return is_coupled, sums

    def _perturb_loop(
        self, key: LoopKey, record: LoopRecord, index: int, changes: State
    ) -> tuple[Solutions, dict[LoopKey, LoopRecord], Run]:
        totals = {key: self.baseline.loop_counts[key]}
        return self._run_with(record_loops(totals, {key: Perturbation(index, changes, record)}))

    def _run_with[T](self, probe: AbstractContextManager[T]) -> tuple[Solutions, T, Run]:
        """The change of the result under a `probe`, what that yields, and the run."""
        with probe as observations:
            run = self.function.run_checked(self.bases, self.divisors, self.guess)
        pairs = zip(run.solutions, self.baseline.solutions, strict=True)
        return tuple(new - old for new, old in pairs), observations, run

    def _grows_with_mesh(self, key: LoopKey) -> bool:
        return self.fine_counts.get(key, 0) >= _MIN_MESH_GROWTH * self.baseline.loop_counts[key]

    def _is_in_user_code(self, key: LoopKey) -> bool:
        """Outside libraries, or next to the function, which may be part of an installed package."""
        function = self.function.function
        while isinstance(function, partial):
            function = function.func
        own_file = getattr(getattr(function, "__code__", None), "co_filename", "")
        is_library = key[0].startswith((*_LIBRARY_DIRECTORIES, "<frozen"))
        return not is_library or Path(key[0]).parent == Path(own_file).absolute().parent


def _measure_last_change(states: list[State]) -> tuple[State, float]:
    """The last change of each array that changes, and its ratio to the one before: the median."""
    last, ratios = {}, []
    for path, array in states[-1].items() if len(states) > 1 else ():
        earlier = [s[path] for s in states[:-1] if path in s and s[path].shape == array.shape]
        if not earlier or not np.isfinite([*earlier, array]).all():
            continue
        if not (change := array - earlier[-1]).any():
            continue
        last[path] = change
        if len(earlier) > 1 and (size := np.linalg.norm(before := earlier[1] - earlier[0])) > 0:
            ratios.append(np.linalg.norm(change) / size)
            if not np.any(change * before):  # each pass fills another part, and may read the last
                last[path] = _HISTORY_FRACTION * (change + before)
    return last, min(float(np.median(ratios)), _MAX_RATIO) if ratios else 0.0


def _scale_state(state: State, factor: float) -> State:
    return {path: factor * array for path, array in state.items()}


def _build_half_mask(change: np.ndarray) -> np.ndarray:
    """Selects half of the axis of the DOFs, at random but alike in all arrays of that length."""
    extents = [len(np.unique(indices)) for indices in np.nonzero(change)]
    size = change.shape[axis := int(np.argmax(extents))]
    mask = np.random.default_rng(0).permutation(size) < size // 2
    return mask.reshape(-1, *(1,) * (change.ndim - axis - 1))
