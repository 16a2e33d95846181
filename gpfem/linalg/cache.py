"""Reuse solvers between calls. A drop-in call has no handle, so matrices are compared by value."""

import logging
import threading
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp

from .solvers import LinearSolver, analysis_cache, create_solver
from .threads import IdleTask, run_with_idle_task

logger = logging.getLogger(__name__)

_MAX_ENTRIES = 4  # the matrices of one step of a coupled time loop
_MAX_NONZEROS = 2_000_000  # in all cached matrices; their factors take up to about 1 GB


@dataclass(frozen=True, eq=False)
class CacheEntry:
    """A matrix, which must not be modified, and its solver."""

    A: sp.csr_matrix
    solver: LinearSolver


class SolverCache:
    """The most recently used solvers, within a memory budget.

    The newest solver is also kept if it exceeds the budget, until its `owner` is deleted.
    """

    def __init__(self) -> None:
        self._entries: list[CacheEntry] = []
        self._oversized: weakref.WeakKeyDictionary[object, CacheEntry] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._oversized.clear()
            analysis_cache.clear()

    def get_entry(
        self, A: sp.csr_matrix, dim: int | None, owner: object, idle_task: IdleTask | None = None
    ) -> CacheEntry:
        """The entry whose matrix equals `A`, which is in canonical format; a new one if none.

        The `idle_task` runs while a new one is factorised.
        """
        with self._lock:
            candidates = (*self._entries, *self._oversized.values())
            entry = next((each for each in candidates if _is_equal(each.A, A)), None)
            del candidates
            self._oversized.clear()  # before factorising, so that two never exist at once
        if entry is None:
            entry = CacheEntry(A, run_with_idle_task(partial(create_solver, A, dim), idle_task))
        else:
            logger.info("Reusing the solver of an identical matrix with %d rows", A.shape[0])
        with self._lock:
            if A.nnz > _MAX_NONZEROS:
                self._oversized[owner] = entry
                return entry
            entries = [entry, *(each for each in self._entries if each is not entry)]
            totals = np.cumsum([each.A.nnz for each in entries[:_MAX_ENTRIES]])
            self._entries = entries[: np.searchsorted(totals, _MAX_NONZEROS, "right")]
        return entry


def _is_equal(A: sp.csr_matrix, B: sp.csr_matrix) -> bool:
    if (A.shape, A.nnz, A.dtype) != (B.shape, B.nnz, B.dtype):
        return False
    arrays = ("data", "indices", "indptr")
    return A is B or all(np.array_equal(getattr(A, name), getattr(B, name)) for name in arrays)


solver_cache = SolverCache()
