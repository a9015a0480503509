"""The state of the guard in this process."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Dict, Protocol, TypeVar

from ddpguard._capture.core import events
from ddpguard._capture.core.exceptions import describe_fault
from ddpguard._capture.core.monitor_link import Callback, MonitorLink
from ddpguard._capture.core.recorder import Recorder
from ddpguard._capture.core.status import RankStatus
from ddpguard._linux.stdio import warn
from ddpguard._model import facts
from ddpguard._model.finding import Finding
from ddpguard._record import layout

T = TypeVar("T")


class _ByClass(Dict[type, Any]):
    def __missing__(self, kind: type) -> Any:
        return self.setdefault(kind, kind())


class _Part(Protocol):
    def __call__(self, kind: type[T], /) -> T: ...


class Parts:
    """Holds one object of each class, made at first use. Hooks keep their state in these."""

    def __init__(self, inherited: Parts | None = None) -> None:
        self.part: _Part = inherited.part if inherited else _ByClass().__getitem__


class Attempt(Parts):
    """All state of one life of the default group. A new set-up or a fork replaces it whole."""

    def __init__(self, status: facts.Status, prepared: Parts | None = None) -> None:
        super().__init__(prepared)
        self.next = Parts()  # filled after the group is destroyed, for the attempt that follows
        self.status = RankStatus(status)
        self.recorder: Recorder | None = None  # None until there is a record, and when off
        self.link: MonitorLink | None = None
        self.key = ""  # by which the ranks of this attempt found one another


class Guard:
    def __init__(self) -> None:
        self.on = False
        self.keywords: dict[str, Any] = {}
        self.callbacks: list[Callback] = []
        self.sections = facts.Sections()
        self.generation = 0  # default groups so far
        self.has_optimizer = False
        self.attempt = Attempt(facts.Status())
        self.process = Parts()  # what outlives an attempt, but not a fork
        self._inherited: list[Parts] = []

    @property
    def recorder(self) -> Recorder | None:
        return self.attempt.recorder

    @property
    def status(self) -> facts.Status:
        """Return the status, for reading. `update` changes it."""
        return self.attempt.status.value

    def update(self, **changes: Any) -> None:
        self.attempt.status.update(**changes)

    def note_unchecked(self, what: str) -> None:
        self.attempt.status.note_unchecked(what)

    def mark_incomplete(self, channel_group: str) -> None:
        self.attempt.status.mark_incomplete(channel_group)

    def begin_attempt(self, devices: facts.Devices, prepared: Parts | None = None) -> None:
        old = self.status
        status = facts.Status(settings=old.settings, devices=devices, unchecked=old.unchecked)
        self.attempt = Attempt(status, prepared)

    def forget_parent(self, devices: facts.Devices) -> None:
        """Start afresh in a forked child, which must not write to its parent's record."""
        self._inherited += [self.attempt, self.process]  # to free a CUDA event here would abort
        off, self.process = self.status.off, Parts()
        self.begin_attempt(devices)
        self.update(off=off)

    def turn_off(self, error: BaseException) -> None:
        if not self.on:
            return
        self.on, self.attempt.recorder = False, None
        status = self.attempt.status
        status.value = facts.Status(self.status.phase, self.status.settings)  # sure to fit
        with contextlib.suppress(Exception):
            status.update(off=describe_fault(error))
        warn(f"the guard turned itself off in this process; training goes on ({self.status.off})")

    def enter_section(self, section: facts.Section) -> None:
        self.sections = facts.Sections((*self.sections.open, section), self.sections.limit_ended_at)
        self.publish_sections()

    def leave_section(self, section: facts.Section) -> None:
        is_limited = section.timeout is not None or section.warn_after is not None
        self.sections = facts.Sections(
            tuple(other for other in self.sections.open if other is not section),
            time.monotonic() if is_limited else self.sections.limit_ended_at,
        )
        self.publish_sections()

    def publish_sections(self) -> None:
        if self.recorder:
            self.recorder.writer.publish(layout.SECTIONS_AREA, self.sections)

    def ask_for_verdict(self) -> Finding | None:
        """Return why the job is being stopped. It blocks until the monitor has read the record."""
        link = self.attempt.link
        if self.recorder is None or link is None:
            return None
        events.verdict_wanted.emit(None)
        return link.ask_for_verdict()


guard = Guard()
