"""Keeps a fault in the guard from reaching the script, or from turning off other checks."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, TypeVar, cast

from ddpguard._capture.core.exceptions import came_from_signal_handler, describe_fault, device_error
from ddpguard._capture.core.state import guard
from ddpguard._linux.stdio import warn
from ddpguard._model.errors import FindingError

Function = TypeVar("Function", bound=Callable[..., Any])


def raise_if_meant_for_script(error: Exception) -> None:
    """Raise a verdict, or what the script's signal handler raised inside one of the hooks."""
    if isinstance(error, FindingError):
        raise error
    if came_from_signal_handler(error):
        with contextlib.suppress(OSError, ValueError):
            guard.mark_incomplete("*")  # a call may be on record that will now never be made
        raise error


def _note_device_error(error: Exception) -> bool:
    """Record a CUDA error that the script's own work has caused, and return whether it is one."""
    line = device_error(error)
    if line and not guard.status.device_error:
        with contextlib.suppress(OSError, ValueError):
            guard.update(device_error=line)
    return bool(line)


class Check:
    """A part of the guard that is turned off alone, for the rest of the process, if it fails.

    Use it as a decorator. The function then returns None if it raises, and on every later call.
    `name` completes the sentence "... is off" in the warning and in the report.
    """

    def __init__(self, name: str, on_fault: Callable[[], None] | None = None) -> None:
        self.name, self._on_fault, self.has_failed = name, on_fault, False

    @property
    def is_on(self) -> bool:
        return guard.on and not self.has_failed

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def safe(*args: Any, **kwargs: Any) -> Any:
            if self.has_failed or not guard.on:
                return None
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self.handle(error)
                return None

        return cast(Function, safe)

    def handle(self, error: Exception) -> None:
        """Deal with an exception in this check. It raises one that is meant for the script."""
        raise_if_meant_for_script(error)
        if not _note_device_error(error):
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if self.has_failed:
            return
        self.has_failed = True
        reason = f"{self.name} is off after a fault in the guard ({describe_fault(error)})"
        try:
            if self._on_fault is not None:
                self._on_fault()
            guard.note_unchecked(reason)
        except Exception as second:
            guard.turn_off(second)
        else:
            warn(f"{reason}; training and the other checks go on")


class _Essential(Check):
    def fail(self, error: Exception) -> None:
        guard.turn_off(error)


# Without its set-up, heartbeat or exit on record, a healthy rank would look lost.
ESSENTIAL = _Essential("the guard")
# Once calls go unseen, the positions of this rank prove nothing.
CALLS = Check("the recording of calls", on_fault=lambda: guard.mark_incomplete("*"))
