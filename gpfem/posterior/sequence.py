"""The posteriors of a solution with several columns."""

import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import overload

from numpy.typing import ArrayLike

from ..export.write import save_series
from .posterior import Posterior


class PosteriorSequence(Sequence[Posterior]):
    """A `Posterior` for each column: each load case, mode or output time.

    Each is computed on first use, and only the latest is stored, so iterating over a long history
    takes the memory of one.
    """

    def __init__(self, build: Callable[[int], Posterior], length: int) -> None:
        self._build, self._length, self._lock = build, length, threading.Lock()
        self._latest: dict[int, Posterior] = {}

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Posterior: ...
    @overload
    def __getitem__(self, index: slice) -> PosteriorSequence: ...
    def __getitem__(self, index: int | slice) -> Posterior | PosteriorSequence:
        if isinstance(index, slice):
            columns = range(self._length)[index]
            return PosteriorSequence(lambda i: self._build(columns[i]), len(columns))
        if not -self._length <= operator.index(index) < self._length:
            raise IndexError(f"There are {self._length} columns, and none has index {index}.")
        column = operator.index(index) % self._length
        with self._lock:
            if column not in self._latest:
                self._latest = {column: self._build(column)}
            return self._latest[column]

    def save(
        self, path: str | os.PathLike[str], *, times: ArrayLike | None = None, **options: object
    ) -> None:
        """Write all columns as one ``.pvd`` series; see `gpfem.save_series`."""
        save_series(path, self, times=times, **options)

    def __getattr__(self, name: str) -> object:
        hint = f" Select a column first: posterior[0].{name}." if hasattr(Posterior, name) else ""
        raise AttributeError(f"A sequence of posteriors has no attribute {name!r}.{hint}")

    def __repr__(self) -> str:
        return f"<{self._length} posteriors, one for each column>"
