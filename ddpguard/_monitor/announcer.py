"""Decides which verdicts are news, writes them to the events file, and prints them."""

from __future__ import annotations

import contextlib
import os
from typing import Callable

from ddpguard._diagnose.verdict import Verdict
from ddpguard._diagnose.words import duration
from ddpguard._finding import ERROR, Finding
from ddpguard._present.log import Log
from ddpguard._ranks import name_ranks
from ddpguard._record import events, folders, processes

_RECOVERED_AFTER = 0.4  # one look can fall between two calls of a rank that is still stuck


class Announcer:
    def __init__(self, attempt: str) -> None:
        self._attempt = attempt
        self._description = folders.read_attempt(attempt)
        self.log = Log("text", self._description.folder if self._description else "")
        self._reader = events.EventReader(attempt)
        self.error: Finding | None = None
        self.is_interrupted = self.was_stopped = False
        self.ends: dict[int, events.Event] = {}
        self.on_event: Callable[[events.Event], None] = lambda _: None
        self._is_supervised = True
        self._said: set[str] = set()
        self._passing: list[tuple[Finding, float, float]] = []  # first and last seen
        self.catch_up()

    def catch_up(self) -> list[events.Event]:
        """With the supervisor, and with an earlier monitor of this attempt."""
        news = self._reader.new_events()
        for event in news:
            self._note(event)
        return news

    def _note(self, event: events.Event) -> None:
        self.is_interrupted |= event.kind == events.INTERRUPTED
        self.was_stopped |= event.kind == events.STOPPING
        self._is_supervised &= event.kind != events.UNSUPERVISED
        if event.kind == events.ENDED:
            self.ends[event.pid] = event
        elif event.kind == events.FINDING and event.finding:
            self._said.add(event.finding.code)
            self.error = self.error or (event.finding if event.finding.severity == ERROR else None)

    @property
    def offset(self) -> int:
        return self._reader.offset

    @property
    def is_supervised(self) -> bool:
        """A `ddpguard run` prints this attempt's events, and writes its page."""
        return self._is_supervised and self._supervisor_lives()

    def _supervisor_lives(self) -> bool:
        supervisor = self._description.supervisor if self._description else None
        return supervisor is not None and processes.is_alive(supervisor)

    def emit(self, event: events.Event) -> None:
        self.on_event(event)
        self._note(event)
        was_supervised = self._is_supervised
        with contextlib.suppress(OSError):
            events.append(self._attempt, event)
        news = self.catch_up()
        is_saved = event in news
        earlier = news[: news.index(event)] if is_saved else news
        was_supervised &= all(other.kind != events.UNSUPERVISED for other in earlier)
        if not (is_saved and was_supervised and self._supervisor_lives()):
            self.log.event(event, os.path.dirname(self._attempt) if is_saved else "")

    def announce(self, verdicts: list[Verdict], now: float, is_healthy: bool) -> None:
        for verdict in reversed(verdicts):  # the error last, where it is read first
            finding = verdict.finding
            if verdict.passing:
                self._warn_of_lateness(finding, now)
            elif (
                verdict.ripe
                and self.error is None
                and (verdict.is_error or finding.code not in self._said)
            ):
                self._said.add(finding.code)
                self.error = finding if verdict.is_error else None
                self.emit(events.Event(events.FINDING, finding=finding))
        for entry in [entry for entry in self._passing if now - entry[2] > _RECOVERED_AFTER]:
            self._passing.remove(entry)
            finding, first, last = entry
            if is_healthy and self.error is None:
                who = name_ranks(finding.culprit_ranks) if finding.culprit_ranks else "the job"
                message = f"{who} recovered, {duration(last - first)} after the warning"
                self.emit(events.Event(events.RECOVERED, message))

    def _warn_of_lateness(self, finding: Finding, now: float) -> None:
        for index, (known, first, _) in enumerate(self._passing):
            if known.code == finding.code and set(finding.culprit_ranks) <= set(
                known.culprit_ranks
            ):
                self._passing[index] = known, first, now
                return
        if self.error is None:
            self._passing.append((finding, now, now))
            self.emit(events.Event(events.FINDING, finding=finding))
