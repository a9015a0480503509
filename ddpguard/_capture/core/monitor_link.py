"""A rank's line to its monitor: it asks for verdicts, and hears the findings."""

from __future__ import annotations

import threading
import time
from typing import Callable

from ddpguard._capture.core.events import error_announced
from ddpguard._capture.core.exceptions import describe_fault
from ddpguard._capture.core.status import RankStatus
from ddpguard._linux.stdio import warn
from ddpguard._model.finding import ERROR, Finding
from ddpguard._record import events, layout, monitor_launch
from ddpguard._record.writer import RecordWriter

Callback = Callable[[Finding], object]

CALLBACK_THREAD = "ddpguard-callbacks"
_VERDICT_TIMEOUT = 8.0


class MonitorLink:
    def __init__(
        self, folder: str, writer: RecordWriter, status: RankStatus, callbacks: list[Callback]
    ) -> None:
        self.launcher = monitor_launch.MonitorLauncher(folder)
        self._folder, self._writer, self._status = folder, writer, status
        self._callbacks = callbacks
        self._events = events.EventReader(folder)
        self._delivering = threading.Lock()
        self._thread: threading.Thread | None = None
        self._calling_back: int | None = None  # the thread that is in a callback

    def ask_for_verdict(self) -> Finding | None:
        """Return why the job is being stopped, once the monitor has read the record so far.

        The script's thread calls it. It blocks for up to 8 s, and for up to 30 s more while
        `on_finding` callbacks run.
        """
        if self._calling_back == threading.get_ident():  # the monitor is waiting for this thread
            return self._status.verdict
        writer = self._writer
        self.launcher.revive()
        request = writer.get(layout.CHECK_WANTED_AT) + 1
        writer.put(layout.CHECK_WANTED_AT, request)
        deadline = time.monotonic() + _VERDICT_TIMEOUT
        while writer.get(layout.CHECK_DONE_AT) < request and time.monotonic() < deadline:
            if not monitor_launch.is_running(self._folder):
                break
            time.sleep(0.005)
        thread = self.deliver()
        if thread and thread.is_alive() and thread.ident != threading.get_ident():
            thread.join(layout.CALLBACK_TIMEOUT)
        return self._status.verdict

    def deliver(self) -> threading.Thread | None:
        """Act on new events without blocking, and return the thread that runs the callbacks."""
        with self._delivering:
            news, earlier = self._events.new_events(), self._thread
            if any(map(_is_error, news)):
                error_announced.emit(None)
            if news:
                arguments = earlier, news, self._events.offset
                self._thread = threading.Thread(
                    None, self._act_on, CALLBACK_THREAD, arguments, daemon=True
                )
                has_findings = any(event.kind == events.FINDING for event in news)
                if (has_findings and self._callbacks) or (earlier and earlier.is_alive()):
                    _start_or_run(self._thread)
                else:
                    self._thread.run()
            return self._thread

    def _act_on(
        self, earlier: threading.Thread | None, news: list[events.Event], offset: int
    ) -> None:
        if earlier and earlier.is_alive():
            earlier.join()
        self._calling_back = threading.get_ident()
        for finding in [e.finding for e in news if e.kind == events.FINDING and e.finding]:
            for callback in list(self._callbacks):
                try:
                    callback(finding)
                except BaseException as error:
                    warn(f"an on_finding callback raised {describe_fault(error)}")
        self._calling_back = None
        for event in news:
            self._keep(event)
        self._writer.put(layout.DELIVERED_AT, offset)

    def _keep(self, event: events.Event) -> None:
        """Keep the findings that a failed call, or the next one, is to raise."""
        status, finding = self._status, event.finding
        if _is_error(event):
            status.error = status.error or finding
        elif event.kind == events.STOPPING:
            status.verdict = status.verdict or finding
        elif event.kind == events.SUSPECTED:
            status.suspicion = finding
        elif event.kind == events.RECOVERED and events.ends_suspicion(event, status.suspicion):
            status.suspicion = None


def _is_error(event: events.Event) -> bool:
    finding = event.finding
    return event.kind == events.FINDING and finding is not None and finding.severity == ERROR


def _start_or_run(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError:  # the interpreter is shutting down
        thread.run()
