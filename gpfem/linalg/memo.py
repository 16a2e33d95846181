"""Caches of results, with bounded memory."""

import hashlib
import weakref
from collections.abc import Callable
from functools import wraps

import numpy as np


class RecentCache[T]:
    """The `size` most recently used entries. A pickled copy is empty."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[object, T] = {}

    def __reduce__(self) -> tuple:
        return RecentCache, (self._size,)

    def clear(self) -> None:
        self._entries.clear()

    def get_entry(self, key: object, compute: Callable[[], T]) -> T:
        """The entry under `key`, from `compute` if there is none."""
        entry = self._entries.pop(key, None)
        self._entries[key] = entry = compute() if entry is None else entry
        for old in list(self._entries)[: -self._size]:
            self._entries.pop(old, None)
        return entry


def cache_by_argument[K, T](function: Callable[[K], T]) -> Callable[[K], T]:
    """As `functools.cache`, but a result is kept only while its argument lives."""
    results: weakref.WeakKeyDictionary[K, T] = weakref.WeakKeyDictionary()

    @wraps(function)
    def get_result(key: K) -> T:
        if key not in results:
            results[key] = function(key)
        return results[key]

    return get_result


def compute_digest(*arrays: np.ndarray) -> bytes:
    """A key for the contents of the `arrays`."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
