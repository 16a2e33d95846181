"""The threads that the user allows, and loops over them."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import chain, pairwise

from threadpoolctl import ThreadpoolController

_MAX_THREADS = 4  # each has its own temporary arrays, and more would wait for the interpreter

# Optional work, whose argument tells when to stop.
type IdleTask = Callable[[Callable[[], bool]], None]

_is_in_parallel_region = ContextVar("is_in_parallel_region", default=False)


def get_thread_count() -> int:
    """Return the number of CPUs in the process's affinity, capped by ``OMP_NUM_THREADS``."""
    cpu_count = os.process_cpu_count() or 1
    # OpenMP allows a list, with one count for each level of nesting.
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpu_count, int(limit)) if limit.isdecimal() and int(limit) else cpu_count


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """``list(map(function, items))``, for calls whose time is spent outside the interpreter."""
    return list(chain(*map_groups_in_threads(lambda group: list(map(function, group)), items)))


def map_groups_in_threads[T, R](
    function: Callable[[Sequence[T]], R], items: Sequence[T]
) -> list[R]:
    """Call `function` in each thread, on consecutive `items`.

    A nested call stays in its thread. It has the same groups, so that sums are rounded alike.
    """
    count = 1 if len(items) < 2 else min(get_thread_count(), len(items), _MAX_THREADS)
    bounds = [len(items) * index // count for index in range(count + 1)]
    first, *others = groups = [items[start:stop] for start, stop in pairwise(bounds)]
    if not others or _is_in_parallel_region.get():
        return list(map(function, groups))
    with _is_in_parallel_region.set(True), limit_blas_threads():
        futures = [_submit_call(function, group) for group in others]
        try:
            return [function(first)] + [
                future.result() if future else function(group)
                for future, group in zip(futures, others, strict=True)
            ]
        finally:
            wait(filter(None, futures))


def run_with_idle_task[R](function: Callable[[], R], idle_task: IdleTask | None) -> R:
    """Call `function`, and meanwhile the `idle_task` in another thread, if one is allowed."""
    if idle_task is None or _is_in_parallel_region.get() or get_thread_count() < 2:
        return function()
    is_done = threading.Event()
    with _is_in_parallel_region.set(True), limit_blas_threads():
        future = _submit_call(idle_task, is_done.is_set)
        try:
            return function()
        finally:
            is_done.set()
            wait([future] if future else [])


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS in one thread. After each call its others spin, on the cores that ours need."""
    process = _get_process_state(os.getpid())
    with process.lock:
        if not process.limit_count:
            process.limits.enter_context(process.controller.limit(limits=1, user_api="blas"))
        process.limit_count += 1
    try:
        yield
    finally:
        with process.lock:
            process.limit_count -= 1
            if not process.limit_count:
                process.limits.close()


def _submit_call[T, R](function: Callable[[T], R], argument: T) -> Future[R] | None:
    """Call `function` in a worker, with NumPy's error state; None if the interpreter is exiting."""
    try:
        return _get_process_state(os.getpid()).pool.submit(copy_context().run, function, argument)
    except RuntimeError:
        return None


class _ProcessState:
    """The worker threads; and the BLAS limit, which the last of concurrent callers removes."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(_MAX_THREADS - 1, "gpfem")
        self.controller, self.limits = ThreadpoolController(), ExitStack()
        self.lock, self.limit_count = threading.Lock(), 0


@cache
def _get_process_state(process_id: int) -> _ProcessState:
    """A forked child has none of its parent's threads, so it needs a state of its own."""
    return _ProcessState()
