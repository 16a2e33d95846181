"""The array that `solve` returns."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsIndex

import numpy as np

from ..errors import EstimationError


class LazyPosterior:
    """Calls `build` on first use, once, from whichever thread."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build, self._lock = build, threading.Lock()
        self._posterior: object = None

    @classmethod
    def from_refusal(cls, message: str) -> LazyPosterior:
        """One that raises an `EstimationError` with this `message`."""

        def raise_error() -> None:
            raise EstimationError(message)

        return cls(raise_error)

    def get_posterior(self) -> object:
        with self._lock:
            if self._posterior is None:
                self._posterior = self._build()
            return self._posterior


class Solution(np.ndarray):
    """The array that `skfem.solve` returns, with its `posterior`. Derived arrays are plain."""

    _lazy: LazyPosterior | None = None

    @property
    def posterior(self) -> Any:
        """The `Posterior` of the exact solution, computed on first use.

        Raises
        ------
        EstimationError
            If no calibrated error estimate can be given. The array itself remains valid.
        """
        if self._lazy is None:
            raise AttributeError("Only the array that gpfem.solve returned has a posterior.")
        return self._lazy.get_posterior()

    def __array_wrap__(  # type: ignore[override]
        self, array: np.ndarray, context: tuple | None = None, return_scalar: bool = False
    ) -> np.ndarray:
        if array is self:  # an in-place operation
            return self
        return array[()] if return_scalar else np.asarray(array)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __array_function__(
        self, func: Callable, types: Iterable[type], args: Iterable, kwargs: Mapping
    ) -> object:
        out = super().__array_function__(func, types, args, kwargs)
        return np.asarray(out) if isinstance(out, Solution) and out is not self else out

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple:
        return np.asarray(self).__reduce_ex__(protocol)


def attach_posterior(u: np.ndarray, lazy: LazyPosterior) -> Solution:
    """A view of `u` whose ``.posterior`` comes from `lazy`."""
    solution = u.view(Solution)
    solution._lazy = lazy
    return solution


def replace_posterior(u: Solution, wrap: Callable[[LazyPosterior], LazyPosterior]) -> None:
    """Put ``wrap(lazy)`` in place of the `lazy` posterior of `u`, before the user has it."""
    assert u._lazy is not None
    u._lazy = wrap(u._lazy)


def _forward_to_ndarray(name: str) -> property:
    """An ndarray method or property that operates on the plain array."""
    return property(lambda self: getattr(np.asarray(self), name))


for _name in (
    *("T", "astype", "copy", "dot", "flatten", "ravel", "repeat", "reshape", "round", "squeeze"),
    *("take", "transpose", "view", "argsort", "cumsum", "conj", "conjugate", "__copy__"),
    "__deepcopy__",
):
    setattr(Solution, _name, _forward_to_ndarray(_name))
