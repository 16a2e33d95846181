"""Observe the user's function while it runs, through `sys.monitoring`."""

import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType

_TOOL_IDS = 3, 4  # those that are not reserved for a kind of tool


@contextmanager
def monitor_events(
    callbacks: Mapping[int, Callable[..., None]],
    codes: Mapping[int, Collection[CodeType]] | None = None,
) -> Iterator[None]:
    """Call each event's callback in this thread, for that event's `codes` or else for all.

    In a callback, ``sys._getframe(2)`` is the frame of the event. No callback is called if other
    tools hold every monitor.
    """
    monitoring, thread = sys.monitoring, threading.get_ident()

    def filter_thread(callback: Callable[..., None], *arguments: object) -> None:
        if threading.get_ident() == thread:
            callback(*arguments)

    for tool in _TOOL_IDS:
        with suppress(ValueError):
            monitoring.use_tool_id(tool, "gpfem")
            break
    else:
        yield
        return
    try:
        for event, callback in callbacks.items():
            monitoring.register_callback(tool, event, partial(filter_thread, callback))
        codes = codes or {}
        for code in {code for each in codes.values() for code in each}:
            monitoring.set_local_events(tool, code, sum(e for e in codes if code in codes[e]))
        monitoring.set_events(tool, sum(callbacks.keys() - codes.keys()))
        yield
    finally:
        monitoring.free_tool_id(tool)
