"""Prints the events of a command's attempts, keeping the verdict for last."""

from __future__ import annotations

import contextlib
import os
import time

from ddpguard._finding import ERROR, Finding
from ddpguard._present.log import Log
from ddpguard._record import events, sidecar, supervision

_LAUNCHER_NOISE_LASTS = 8.0


class Relay:
    def __init__(self, supervisor: supervision.Supervisor, log: Log) -> None:
        self._supervisor, self._log = supervisor, log
        self._readers: dict[str, events.EventReader] = {}
        self._held: list[tuple[Finding, str, float]] = []
        self._last_verdict: tuple[Finding, str] | None = None
        self._notes: list[events.Event] = []
        self._said: set[tuple[str, str]] = set()
        self._failed: set[str] = set()

    @property
    def attempts(self) -> list[str]:
        return list(self._readers)

    @property
    def has_failed(self) -> bool:
        return bool(self._failed)

    @property
    def recovered(self) -> bool:
        """A later attempt than the one that failed ran without an error."""
        return bool(self._readers) and self.attempts[-1] not in self._failed

    def monitors_have_ended(self) -> bool:
        return not any(
            sidecar.Sidecar(attempt).is_running()
            for attempt in self._readers
            if os.path.exists(sidecar.lock_path(attempt))
        )

    def mark_interrupted(self) -> None:
        self.poll()
        for attempt in self._readers:
            with contextlib.suppress(OSError):
                events.append(attempt, events.Event(events.INTERRUPTED))

    def poll(self) -> None:
        for attempt in supervision.announced(self._supervisor):
            self._readers.setdefault(attempt, events.EventReader(attempt))
        for attempt, reader in self._readers.items():
            for event in reader.new_events():
                self._handle(attempt, event)
        while self._held and time.monotonic() - self._held[0][2] > _LAUNCHER_NOISE_LASTS:
            finding, report, _ = self._held.pop(
                0
            )  # the job goes on, so there is no end to wait for
            self._log.finding(finding, report)

    def _handle(self, attempt: str, event: events.Event) -> None:
        finding, report = event.finding, os.path.dirname(attempt)
        if event.kind == events.NOTE:
            self._notes.append(event)
        elif event.kind != events.FINDING or finding is None or finding.severity != ERROR:
            self._log.event(event, report)
        else:
            self._failed.add(attempt)
            if self._log.format == "json":
                self._log.finding(finding, report)
            elif (finding.code, finding.summary) not in self._said:
                self._said.add((finding.code, finding.summary))
                self._log.message(events.FINDING, f"found [{finding.code}]: {finding.summary}")
                self._held.append((finding, report, time.monotonic()))
                self._last_verdict = finding, report

    def finish(self, has_failed: bool) -> None:
        self.poll()
        for note in self._notes:
            self._log.event(note, "")
        last = [(finding, report) for finding, report, _ in self._held]
        if not last and has_failed and self._last_verdict:
            last = [self._last_verdict]
        for finding, report in last:
            self._log.finding(finding, report)
