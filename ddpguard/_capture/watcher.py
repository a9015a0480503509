"""The guard's one thread in a rank: heartbeat, stacks, queued calls, and findings for callbacks."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time

from ddpguard._capture import completion, groups, passes, raised, signals, threads
from ddpguard._capture.guard import guard, safely, warn
from ddpguard._capture.recorder import Recorder
from ddpguard._capture.training import state as training
from ddpguard._finding import ERROR, Finding
from ddpguard._record import events, layout, view
from ddpguard._record.sidecar import Sidecar

_PERIOD, _PERIOD_IN_MOTION = 0.2, 0.4
_QUIET_AFTER, _STACKS_EVERY, _SUSPENDED_AFTER = 0.3, 1.0, 2.0


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self.monitor = Sidecar(recorder.attempt)
        self._recorder, self._writer = recorder, recorder.writer
        self._events = events.EventReader(recorder.attempt)
        self._thread = threading.Thread(target=self._run, name=threads.THREAD_NAME, daemon=True)
        self._stopping = threading.Lock()  # held until then; far cheaper to wait on than an Event
        self._stopping.acquire()
        self._beating, self._delivering = threading.RLock(), threading.Lock()
        self._callbacks: threading.Thread | None = None
        self._awake_since = self._beat_at = self._stacks_at = time.monotonic()
        self._moved_at, self._calls, self._abandoned_at = self._awake_since, 0, -1
        self._other_threads = True
        self._period = _PERIOD

    def start(self) -> None:
        self.monitor.ensure_running()
        self._thread.start()
        self.beat()  # now with the thread's id, in case the script takes the GIL and keeps it

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # it was stopped before
            self._stopping.release()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(2)

    def _run(self) -> None:
        while guard.on and not self._stopping.acquire(timeout=self._period):
            self._tick()

    @safely
    def _tick(self) -> None:
        completion.queues.poll()
        training.post(self._recorder)
        now, has_moved = time.monotonic(), self._recorder.count != self._calls
        if has_moved:
            self._moved_at, self._calls = now, self._recorder.count
        # Each waking takes the GIL from the script, but queued calls are seen to end only here.
        self._period = _PERIOD_IN_MOTION if has_moved and not completion.queues.is_used else _PERIOD
        is_quiet = now - self._moved_at >= _QUIET_AFTER
        # A job that is making calls needs no proof of a deadlock, so its threads are not read.
        self._other_threads = not is_quiet or threads.others_could_call(
            {this.thread for this in list(passes.running) if this.is_waiting},
            set(groups.backend_threads),
        )
        is_outdated = self._stacks_at <= self._moved_at or now - self._stacks_at > _STACKS_EVERY
        if is_quiet and is_outdated:
            self._post_stacks()
            self._clear_abandoned_waits()
        if guard.status.uncaught is None and not threading.main_thread().is_alive():
            error = raised.that_ended_the_script()
            if error is not None:  # other threads keep the process from exiting
                guard.status.uncaught = raised.describe(error)
                guard.post_status()
        self.beat()
        self.deliver()
        self.monitor.revive(is_needed=not has_moved)

    def _clear_abandoned_waits(self) -> None:
        """An exception from a signal handler can leave a call marked as blocked."""
        ring, blocked = self._recorder.ring, bytes([view.BLOCKED])
        at = ring.find(blocked, layout.STATES_AT, layout.CALLS_AT)
        is_abandoned = at >= 0 and not passes.running and not threads.any_is_in_a_call()
        if is_abandoned and at == self._abandoned_at and ring[at] == view.BLOCKED:
            ring[at] = view.OPEN
        self._abandoned_at = at if is_abandoned else -1

    def _post_stacks(self) -> None:
        stacks = threads.stacks()
        self._stacks_at = stacks.at
        if not self._writer.post(layout.STACKS_BOARD, stacks):
            main_only = dataclasses.replace(stacks, threads=stacks.threads[:1])
            self._writer.post(layout.STACKS_BOARD, main_only)

    def refresh(self) -> None:
        """From any thread that is about to ask for a verdict."""
        completion.queues.poll()
        training.post(self._recorder, at_once=True)
        self.beat()
        self.monitor.revive()

    def beat(self) -> None:
        with self._beating:
            now = time.monotonic()
            if now - self._beat_at > _SUSPENDED_AFTER:
                self._awake_since = now
            self._beat_at = now
            pulse = layout.PULSE.pack(
                now,
                time.time(),
                self._awake_since,
                completion.queues.progress_at,
                (self._thread.native_id or 0) if signals.can_dump() else 0,
                self._other_threads,
                bool(guard.callbacks),
            )
            self._recorder.ring[layout.PULSE_AT : layout.PULSE_AT + len(pulse)] = pulse

    def deliver(self, patience: float = 0.0) -> None:
        """Pass new findings to the callbacks, and wait up to `patience` for those to return."""
        with self._delivering:
            news = self._events.new_events()
            if news:
                findings = [e.finding for e in news if e.kind == events.FINDING and e.finding]
                verdicts = [e.finding for e in news if e.kind == events.STOPPING and e.finding]
                arguments = (self._callbacks, findings, verdicts, self._events.offset)
                self._callbacks = threading.Thread(
                    target=self._call_back, args=arguments, name="ddpguard-callbacks", daemon=True
                )
                if (findings and guard.callbacks) or (arguments[0] and arguments[0].is_alive()):
                    self._start_or_run(self._callbacks)
                else:
                    self._callbacks.run()
            callbacks = self._callbacks
        is_another = callbacks is not threading.current_thread()
        if patience and callbacks and callbacks.is_alive() and is_another:
            callbacks.join(patience)

    @staticmethod
    def _start_or_run(thread: threading.Thread) -> None:
        try:
            thread.start()
        except RuntimeError:  # the interpreter is shutting down
            thread.run()

    def _call_back(
        self,
        earlier: threading.Thread | None,
        findings: list[Finding],
        verdicts: list[Finding],
        offset: int,
    ) -> None:
        if earlier and earlier.is_alive():
            earlier.join()
        for finding in findings:
            for callback in list(guard.callbacks):
                try:
                    callback(finding)
                except BaseException as error:
                    warn(f"an on_finding callback raised {error!r}")
        if guard.watcher is self:
            guard.error = guard.error or next((f for f in findings if f.severity == ERROR), None)
            guard.verdict = guard.verdict or next(iter(verdicts), None)
        self._writer.put(layout.DELIVERED_AT, offset)
