"""Lets one of the guard's checks fail without taking the others with it."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar, cast

from ddpguard._capture.core.state import describe_fault, guard, raise_if_meant_for_script, warn

Function = TypeVar("Function", bound=Callable[..., Any])


class Check:
    """A part of the guard that is turned off alone, for the rest of the process, if it fails.

    Use it as a decorator. The function then returns None if it raises, and on every later call.
    `name` completes the sentence "... is off" in the warning and in the report.
    """

    def __init__(self, name: str, on_fault: Callable[[], None] | None = None) -> None:
        self.name, self._on_fault, self._has_failed = name, on_fault, False

    @property
    def is_on(self) -> bool:
        return guard.on and not self._has_failed

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def safe(*args: Any, **kwargs: Any) -> Any:
            if self._has_failed or not guard.on:
                return None
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self.fail(error)
                return None

        return cast(Function, safe)

    def fail(self, error: Exception) -> None:
        """Turn the check off because of `error`, unless that is meant for the script."""
        raise_if_meant_for_script(error)
        if self._has_failed:
            return
        self._has_failed = True
        reason = f"{self.name} is off after a fault in the guard ({describe_fault(error)})"
        try:
            if self._on_fault is not None:
                self._on_fault()
            guard.note_unchecked(reason)
        except Exception as second:
            guard.turn_off(second)
        else:
            warn(f"{reason}; training and the other checks go on")


# Once calls go unseen, the positions of this rank prove nothing.
CALLS = Check("the recording of calls", on_fault=lambda: guard.mark_incomplete("*"))
