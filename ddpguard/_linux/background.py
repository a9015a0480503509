"""Runs work in threads that the script cannot see, and that cannot hold it up."""

from __future__ import annotations

import _thread
import contextlib
from typing import Callable, Generic, TypeVar

T = TypeVar("T")

_idents: set[int] = set()


def is_background_thread(ident: int) -> bool:
    return ident in _idents


def forget_parent() -> None:
    """Call it in a forked child, where a new thread may get the id of one of the parent's."""
    _idents.clear()


class Task(Generic[T]):
    """Calls `function` in a daemon thread that `threading.enumerate()` does not list.

    Scripts join every thread in that list. `function` must not call `threading.current_thread()`,
    also not through `Thread.join` or `logging`, because that would add the thread to it.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self.result: T | None = None  # stays None if the function raises
        self.native_id = 0
        self._function = function
        self._running, starting = _thread.allocate_lock(), _thread.allocate_lock()
        self._running.acquire()
        starting.acquire()
        self.ident = _thread.start_new_thread(self._run, (starting,))
        starting.acquire()

    def _run(self, starting: _thread.LockType) -> None:
        ident = _thread.get_ident()
        _idents.add(ident)
        self.native_id = _thread.get_native_id()
        starting.release()
        try:
            with contextlib.suppress(Exception):
                self.result = self._function()
        finally:
            _idents.discard(ident)
            self._running.release()

    def wait(self, seconds: float) -> bool:
        """Block for at most `seconds`, and return whether the function has ended."""
        has_ended = self._running.acquire(timeout=seconds)
        if has_ended:
            self._running.release()
        return has_ended


def call_with_timeout(function: Callable[[], T], seconds: float) -> T | None:
    """Return the function's result, or None if it raises or takes too long.

    It is for files on a network file system, where any system call can block without limit.
    """
    try:
        task = Task(function)
    except RuntimeError:  # no thread can be started, as during the interpreter's shutdown
        return None
    task.wait(seconds)
    return task.result
