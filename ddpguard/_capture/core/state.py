"""The state of the guard in this process, and the net under every hook."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
import traceback
from typing import TYPE_CHECKING, Any, Callable, TypeVar, cast

from ddpguard._model import facts
from ddpguard._model.errors import FindingError
from ddpguard._model.finding import Finding
from ddpguard._model.secrets import mask
from ddpguard._record import layout, monitor_launch

if TYPE_CHECKING:
    from ddpguard._capture.core.recorder import Recorder
    from ddpguard._capture.heartbeat import Heartbeat

Function = TypeVar("Function", bound=Callable[..., Any])

_CHECK_PATIENCE, _MOST_UNCHECKED = 8.0, 32
CALLBACK_PATIENCE = 30.0


def warn(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"ddpguard: {message}\n".encode(errors="replace"))


def describe_fault(error: BaseException) -> str:
    """Return the type and message of an exception, even if its own `__str__` raises."""
    return mask("".join(traceback.format_exception_only(type(error), error)).strip())[:200]


class Guard:
    def __init__(self) -> None:
        self.keywords: dict[str, Any] = {}
        self.status = facts.Status()
        self.callbacks: list[Callable[[Finding], object]] = []
        self.sections = facts.Sections()
        self.generation = 0
        self.on = False
        self.recorder: Recorder | None = None  # None while there is no record, or when off
        self.heartbeat: Heartbeat | None = None
        self.verdict: Finding | None = None  # why the job is being stopped
        self.error: Finding | None = None  # the first one, whether or not it stops the job
        self.suspicion: Finding | None = None  # a fault that the script may yet handle
        self.pid = os.getpid()

    def publish_status(self) -> None:
        recorder = self.recorder
        if recorder and not recorder.writer.publish(layout.STATUS_AREA, self.status):
            raise ValueError("the status does not fit its record")

    def turn_off(self, error: BaseException) -> None:
        if not self.on:
            return
        self.on = False
        self.status.off = describe_fault(error)
        recorder, self.recorder = self.recorder, None
        if recorder:
            with contextlib.suppress(Exception):
                brief = facts.Status(self.status.phase, self.status.settings, off=self.status.off)
                recorder.writer.publish(layout.STATUS_AREA, brief)
        warn(f"the guard turned itself off in this process; training goes on ({self.status.off})")

    def note_unchecked(self, what: str) -> None:
        """Have the report list something that the guard does not check in this process."""
        unchecked = self.status.unchecked
        if what not in unchecked and len(unchecked) < _MOST_UNCHECKED:
            unchecked.append(what)
            self.publish_status()

    def mark_incomplete(self, channel_group: str) -> None:
        opaque = self.status.opaque
        if channel_group not in opaque and "*" not in opaque:
            opaque.append(channel_group if len(opaque) < 200 else "*")
            self.publish_status()

    def enter_section(self, section: facts.Section) -> None:
        self._publish_sections((*self.sections.open, section), self.sections.limit_ended_at)

    def leave_section(self, section: facts.Section) -> None:
        limited = section.timeout is not None or section.warn_after is not None
        self._publish_sections(
            tuple(other for other in self.sections.open if other is not section),
            time.monotonic() if limited else self.sections.limit_ended_at,
        )

    def _publish_sections(self, still_open: tuple[facts.Section, ...], ended: float | None) -> None:
        self.sections = facts.Sections(still_open, ended)
        recorder = self.recorder
        if recorder:
            safely(recorder.writer.publish)(layout.SECTIONS_AREA, self.sections)

    def ask_for_verdict(self) -> Finding | None:
        """Block briefly until the monitor has looked at what this rank has written so far."""
        recorder, heartbeat = self.recorder, self.heartbeat
        if recorder is None or heartbeat is None:
            return None
        writer = recorder.writer
        heartbeat.refresh()
        handle = writer.get(layout.CHECK_WANTED_AT) + 1
        writer.put(layout.CHECK_WANTED_AT, handle)
        deadline = time.monotonic() + _CHECK_PATIENCE
        while writer.get(layout.CHECK_DONE_AT) < handle and time.monotonic() < deadline:
            if not monitor_launch.is_running(recorder.attempt):
                break
            time.sleep(0.005)
        heartbeat.deliver(CALLBACK_PATIENCE)
        return self.verdict

    def forget_parent(self) -> None:
        """In a forked child, which must not write to its parent's record."""
        self.recorder = self.heartbeat = self.verdict = self.error = self.suspicion = None
        self.status = facts.Status(
            settings=self.status.settings, off=self.status.off, unchecked=self.status.unchecked
        )
        self.pid = os.getpid()


guard = Guard()


def raise_if_meant_for_script(error: Exception) -> None:
    """Raise a verdict, or what the script's signal handler raised inside one of the hooks."""
    if isinstance(error, FindingError):
        raise error
    if came_from_signal_handler(error):
        with contextlib.suppress(OSError, ValueError):
            guard.mark_incomplete("*")  # a call may be on record that will now never be made
        raise error


def handle_fault(error: Exception) -> None:
    """Turn the guard off after a fault of its own."""
    raise_if_meant_for_script(error)
    guard.turn_off(error)


def safely(function: Function) -> Function:
    """A fault in `function` turns the guard off and gives None, as does every later call."""

    @functools.wraps(function)
    def safe(*args: Any, **kwargs: Any) -> Any:
        if not guard.on:
            return None
        try:
            return function(*args, **kwargs)
        except Exception as error:
            handle_fault(error)
            return None

    return cast(Function, safe)


def signal_handler_codes(*numbers: int) -> set[object]:
    """For these signals, or for all."""
    handlers = (signal.getsignal(number) for number in numbers or signal.valid_signals())
    targets = (getattr(handler, "func", handler) for handler in handlers if callable(handler))
    return {
        getattr(target, "__code__", None) or getattr(type(target).__call__, "__code__", None)
        for target in targets
    }


def came_from_signal_handler(error: BaseException) -> bool:
    """The script's handlers run wherever the main thread is, and their exceptions are its own."""
    codes = signal_handler_codes()
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
