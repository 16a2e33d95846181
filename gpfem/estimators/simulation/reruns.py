"""The reruns of a simulation, each made once and shared by all its columns and bases."""

import logging
import re
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from functools import cached_property

import numpy as np
from tqdm.auto import tqdm

from ...errors import EstimationError
from ...fem.types import Basis
from ...problems.form import BASIS_MISMATCH_ERRORS
from ...progress import create_progress_bar
from .function import BASIS_REMEDY, Divisors, Run, SimulationFunction, Solutions
from .hierarchy import MeshHierarchy
from .iterations import IterationError, LoopAnalysis
from .time_loop import LoopKey, find_growing_loops, has_solver_call
from .tolerances import SolverError, measure_solver_errors

logger = logging.getLogger(__name__)

_BLOW_UP_FACTOR = 1e6  # over the largest value of the first run; no resolved feature grows so much
_REPEAT_RTOL = 1e-6  # of the largest value; iterative solvers with a random start differ by less
_MAX_CHEAP_UNKNOWNS = 10_000  # below this, Python's overhead is much of a run
_MAX_RESTARTS = 20  # from the last result, of an iteration that stops before it has converged
_RESTART_RTOL = 0.01  # a restart that changes this fraction of what all did has converged
_MIN_FIXED_EFFECT = 0.8  # of a pass's effect with halved steps, if it does not depend on them
_NON_FINITE_MESSAGE = re.compile(r"\b(nans?|infs?|infinite|finite)\b", re.I)

type RunKey = tuple[int, Divisors]  # the number of uniform refinements, and the steps' divisors


class InstabilityError(EstimationError):
    """A rerun blew up, or its solver failed. A smaller step may cure that."""


class Reruns:
    """Calls a simulation on the meshes of a `hierarchy`, with divided steps.

    Attributes
    ----------
    solutions
        The result whose error is estimated: on the first meshes, with the undivided steps.
    """

    def __init__(
        self,
        function: SimulationFunction,
        hierarchy: MeshHierarchy,
        solutions: Solutions,
        executor: Executor | None,
        is_progress_shown: bool,
    ) -> None:
        self.function, self.hierarchy, self.solutions = function, hierarchy, solutions
        self.undivided: Divisors = (1,) * len(function.steps)
        self.executor, self.is_progress_shown = executor, is_progress_shown
        self._runs: dict[RunKey, Run | InstabilityError] = {}
        self._curved_runs: dict[tuple, Run] = {}
        self._solver_errors: dict[RunKey, list[SolverError]] = {}
        self._futures: dict[RunKey, Future] = {}
        self._lock = threading.RLock()
        self._bar: tqdm | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"executor": None, "_futures": {}, "_lock": None, "_bar": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @contextmanager
    def track_progress(self) -> Iterator[None]:
        """Count the reruns in a progress bar, and start those that every estimate needs."""
        with self._lock, create_progress_bar(self.is_progress_shown, "Reruns", unit="run") as bar:
            self._bar = bar
            try:
                self._submit_first_runs()
                yield
            finally:
                self._bar = None
                for future in self._futures.values():
                    future.cancel()
                self._futures.clear()

    def divide_step(self, index: int, divisor: int) -> Divisors:
        """The divisors that change only the step with this `index`."""
        return tuple(divisor if i == index else 1 for i in range(len(self.undivided)))

    @property
    def is_expensive(self) -> bool:
        """Whether the problem is so large that each rerun should be avoided if possible."""
        return sum(len(u) for u in self.solutions) > _MAX_CHEAP_UNKNOWNS

    def get_solutions(self, level: int, divisors: Divisors) -> Solutions:
        """Those of `get_run`; but a time-dependent problem need not repeat its first run."""
        if divisors and (level, divisors) == (0, self.undivided):
            return self.solutions
        return self.get_run(level, divisors).solutions

    def get_run(self, level: int, divisors: Divisors) -> Run:
        """The run after `level` uniform refinements. Raises `InstabilityError` if it blew up."""
        key = level, divisors
        if key not in self._runs:
            try:
                self._runs[key] = self._compute_run(level, divisors)
            except InstabilityError as error:
                self._runs[key] = error
        if isinstance(run := self._runs[key], InstabilityError):
            raise run
        return run

    @cached_property
    def iteration_errors(self) -> list[IterationError]:
        """Those that no rerun reduces. The runs with smaller steps and cells must be done."""
        if self._is_truncated:  # the restarts measure it
            return []
        runs = {key: run for key, run in sorted(self._runs.items()) if isinstance(run, Run)}
        coarse = {divisors: run for (level, divisors), run in runs.items() if not level}
        step_loops: set[LoopKey] = set()
        for index in range(len(self.undivided)):
            keys = (self.divide_step(index, divisor) for divisor in (2, 3, 4))
            counts = [coarse[key].loop_counts for key in keys if key in coarse]
            step_loops |= find_growing_loops(counts).keys()
        fine = next(run for (level, _), run in runs.items() if level)
        guess = self.solutions if self._restarted_run else None

        def analyze_run(divisors: Divisors) -> LoopAnalysis:
            call = self.function, self.hierarchy.get_bases(0), divisors, guess
            return LoopAnalysis(*call, self.get_run(0, divisors), step_loops, fine.loop_counts)

        analysis = analyze_run(min(coarse))
        errors = list(analysis.list_errors())
        if not (analysis.has_time_loop and errors):
            return errors
        # Passes that shrink with the steps, such as those that start a multistep method, converge.
        halved = analyze_run(tuple(2 * divisor for divisor in analysis.divisors)).list_errors()
        effects = {error.loop: error.pass_effect for error in halved}
        return [e for e in errors if effects.get(e.loop, 0) >= _MIN_FIXED_EFFECT * e.pass_effect]

    def list_solver_errors(self) -> list[SolverError]:
        """Those of SciPy's solvers, in the runs with the largest and smallest cells and steps."""
        runs = {key: run for key, run in self._runs.items() if isinstance(run, Run)}
        if self._is_truncated or not any(has_solver_call(r.loop_counts) for r in runs.values()):
            return []
        keys = {(0, self.undivided), max(key for key in runs if not key[0]), max(runs)}
        for level, divisors in sorted(keys - self._solver_errors.keys()):
            bases, guess = self.hierarchy.get_bases(level), self._prolong_guess(level, divisors)
            with measure_solver_errors() as errors:
                self.function.run_checked(bases, divisors, guess)
            self._solver_errors[level, divisors] = list(errors.values())
        return [error for errors in self._solver_errors.values() for error in errors]

    def get_curved_run(
        self, divisors: Divisors, level: int, degree: int, use_alternative: bool
    ) -> Run:
        """The same on curved cells; see `MeshHierarchy.get_curved_bases`."""
        with self._lock:
            if (key := (divisors, level, degree, use_alternative)) not in self._curved_runs:
                guess = (
                    self.get_run(level, divisors).solutions if self.function.warm_start else None
                )
                bases = self.hierarchy.get_curved_bases(level, degree, use_alternative)
                self._curved_runs[key] = self._run_on_bases(bases, divisors, guess)
            return self._curved_runs[key]

    def _run_on_bases(
        self, bases: tuple[Basis, ...], divisors: Divisors, guess: Solutions | None
    ) -> Run:
        """One run, restarted from its own result if the first run had not converged either."""
        run = self._call_checked(bases, divisors, guess)
        if guess is None:
            return run
        if compute_relative_change(run.solutions, guess) == 0:  # it accepted the guess as it is
            return self._call_checked(bases, divisors, None)
        return self._restart_until_converged(bases, run, guess) if self._is_truncated else run

    def _compute_run(self, level: int, divisors: Divisors) -> Run:
        if (level, divisors) == (0, self.undivided):
            return self._repeat_first_run()
        guess = self._prolong_guess(level, divisors)
        future = self._futures.pop((level, divisors), None)
        bases = self.hierarchy.get_bases(level)
        if future is not None:
            return self._call_checked(bases, divisors, None, future)
        return self._run_on_bases(bases, divisors, guess)

    def _prolong_guess(self, level: int, divisors: Divisors) -> Solutions | None:
        if not (level and self.function.warm_start):
            return None
        return self.hierarchy.prolong_solutions(level, self.get_solutions(level - 1, divisors))

    def _repeat_first_run(self) -> Run:
        """Check that the function still gives `solutions`. With a warm start, also converge it."""
        bases, key = self.hierarchy.get_bases(0), (0, self.undivided)
        if self._restarted_run and not self._is_truncated:
            return self._restarted_run
        run = self._call_checked(bases, self.undivided, None, self._futures.pop(key, None))
        if (change := compute_relative_change(run.solutions, self.solutions)) > _REPEAT_RTOL:
            raise EstimationError(
                f"simulate is not repeatable: a second call with the same arguments differs by "
                f"{change:.2g} of the solution. Seed any random numbers, leave outer arrays "
                "unchanged, and read u.posterior before changing the values that simulate uses."
            )
        if self._restarted_run:
            return self._restart_until_converged(bases, self._restarted_run, self.solutions)
        return run

    @cached_property
    def _restarted_run(self) -> Run | None:
        """A stationary problem, solved again from its solution."""
        if self.function.steps or not self.function.warm_start:
            return None
        return self._call_checked(self.hierarchy.get_bases(0), (), self.solutions)

    @property
    def _is_truncated(self) -> bool:
        """Whether the function's iteration stops before it has converged."""
        run = self._restarted_run
        return (
            run is not None
            and compute_relative_change(run.solutions, self.solutions) > _REPEAT_RTOL
        )

    def _restart_until_converged(self, bases: tuple[Basis, ...], run: Run, guess: Solutions) -> Run:
        for _ in range(_MAX_RESTARTS):
            previous, run = run, self._call_checked(bases, (), run.solutions)
            change = compute_relative_change(run.solutions, previous.solutions)
            if change <= _RESTART_RTOL * compute_relative_change(run.solutions, guess):
                return run
        raise EstimationError(
            f"simulate does not converge when restarted from its own result through "
            f"{self.function.warm_start}=. That keyword must be a starting guess that does not "
            "change the solution, not an initial condition."
        )

    def _submit_first_runs(self) -> None:
        if self._runs or self.executor is None:
            return
        divisors = (3 if self.is_expensive else 4), 2
        keys = [(0, self.divide_step(i, k)) for i in range(len(self.undivided)) for k in divisors]
        if not self.function.warm_start:
            keys.insert(0, (1, self.undivided))
            if not (self.is_expensive and self.undivided):
                keys.append((0, self.undivided))
        for key in keys:
            if future := self._submit_run(self.hierarchy.get_bases(key[0]), key[1], None):
                self._futures[key] = future

    def _submit_run(
        self, bases: tuple[Basis, ...], divisors: Divisors, guess: Solutions | None
    ) -> Future | None:
        if self.executor is not None:
            with suppress(RuntimeError):  # it was shut down before the posterior was read
                return self.executor.submit(_rerun_function, self.function, bases, divisors, guess)
        return None

    def _call_checked(
        self,
        bases: tuple[Basis, ...],
        divisors: Divisors,
        guess: Solutions | None,
        future: Future | None = None,
    ) -> Run:
        description = self.function.describe_call(bases, divisors)
        logger.info("Rerunning simulate with %s", description)
        future = future or self._submit_run(bases, divisors, guess)
        is_refined = bases is not self.hierarchy.get_bases(0)
        try:
            run = future.result() if future else self.function.run_checked(bases, divisors, guess)
        except (ArithmeticError, ValueError, IndexError) as error:
            if is_refined and self.function.steps and _is_numerical_failure(error):
                raise InstabilityError(f"simulate raised {error!r} with {description}.") from error
            if is_refined and type(error) in BASIS_MISMATCH_ERRORS:
                refusal = EstimationError(
                    f"simulate failed on a refined basis: {error!r}. {BASIS_REMEDY}"
                )
                refusal.add_note(f"gpfem called simulate with {description}.")
                raise refusal from error
            raise
        finally:
            if self._bar is not None:
                self._bar.update()
        for u, first in zip(run.solutions, self.solutions, strict=True):
            if not abs(u).max() <= _BLOW_UP_FACTOR * (
                abs(first).max() or np.finfo(float).max / _BLOW_UP_FACTOR
            ):
                raise InstabilityError(
                    f"simulate is unstable or diverges with {description}: it returned values of "
                    f"size {abs(u).max():.2g}. Pass every time step in steps=, so that gpfem can "
                    "reduce it, and check that each iteration converges."
                )
        return run


def compute_relative_change(new: Solutions, old: Solutions) -> float:
    """The largest change of a value, over the largest value of its array."""
    changes = (
        (abs(a - b).max(), max(abs(a).max(), abs(b).max())) for a, b in zip(new, old, strict=True)
    )
    return max(float(change / size) if change else 0.0 for change, size in changes)


def _rerun_function(
    function: SimulationFunction,
    bases: tuple[Basis, ...],
    divisors: Divisors,
    guess: Solutions | None,
) -> Run:
    return function.run_checked(bases, divisors, guess)


def _is_numerical_failure(error: Exception) -> bool:
    """Whether `error` is what a solver raises for an overflowed state."""
    if isinstance(error, FloatingPointError | OverflowError | np.linalg.LinAlgError):
        return True
    return type(error) is ValueError and _NON_FINITE_MESSAGE.search(str(error)) is not None
