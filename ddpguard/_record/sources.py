"""Reads the script's source files, which may be on a file system that has stalled."""

from __future__ import annotations

import functools
import linecache
import os

from ddpguard._linux.background import Task

_TIMEOUT = 2.0

_overdue: dict[int, Task[list[str]]] = {}  # by pid, since a fork copies this and not the thread


class _UnavailableError(Exception):
    """It has a class of its own, so that a signal handler's exception is never taken for it."""


@functools.lru_cache(maxsize=256)
def _read(file: str) -> list[str]:
    if os.getpid() in _overdue and not _overdue[os.getpid()].wait(0):
        raise _UnavailableError
    try:
        task = Task(lambda: linecache.getlines(file))
    except RuntimeError:  # the interpreter is shutting down
        raise _UnavailableError from None
    if not task.wait(_TIMEOUT):
        _overdue[os.getpid()] = task
        raise _UnavailableError
    return task.result or []


def lines_of(file: str) -> list[str]:
    """Return a file's lines, or none if they cannot be had.

    It blocks for at most 2 s, and then not at all for as long as that read is stuck.
    """
    try:
        return _read(file)
    except _UnavailableError:
        return []
