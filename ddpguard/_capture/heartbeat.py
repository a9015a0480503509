"""The guard's one thread in a rank: heartbeat, stacks, queued calls, and findings for callbacks."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time

from ddpguard._capture.comms import completion, ddp_backward, groups
from ddpguard._capture.core import exceptions
from ddpguard._capture.core.failsafe import CALLS, Check
from ddpguard._capture.core.recorder import Recorder
from ddpguard._capture.core.state import describe_fault, guard, safely, warn
from ddpguard._capture.process import signals, threads
from ddpguard._capture.training import state as training
from ddpguard._linux import background
from ddpguard._model import view
from ddpguard._model.finding import ERROR
from ddpguard._record import events, layout
from ddpguard._record.monitor_launch import MonitorLauncher

_PERIOD, _PERIOD_IN_MOTION = 0.2, 0.4
_QUIET_AFTER, _STACKS_EVERY, _SUSPENDED_AFTER = 0.3, 1.0, 2.0
_THREADS = Check("the look at this rank's threads and stacks")
_POSTING = Check("the recording of data for the checks of silent failures")


@CALLS
def _poll_queues() -> None:
    completion.queues.poll()


@_POSTING
def _post_training(recorder: Recorder, at_once: bool = False) -> None:
    training.publish(recorder, at_once)


class Heartbeat:
    def __init__(self, recorder: Recorder) -> None:
        self.monitor = MonitorLauncher(recorder.attempt)
        self._recorder, self._writer = recorder, recorder.writer
        self._events = events.EventReader(recorder.attempt)
        self._task: background.Task[None] | None = None
        self._stopping = threading.Lock()  # held until then; far cheaper to wait on than an Event
        self._stopping.acquire()
        self._beating, self._delivering = threading.RLock(), threading.Lock()
        self._callbacks: threading.Thread | None = None
        self._awake_since = self._beat_at = self._stacks_at = time.monotonic()
        self._moved_at, self._calls = self._awake_since, 0
        self._abandoned: set[int] = set()
        self._other_threads = True
        self._period = _PERIOD

    def start(self) -> None:
        self.monitor.ensure_running()
        self._task = background.Task(self._run)
        self.beat()  # now with the thread's id, in case the script takes the GIL and keeps it

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # it was stopped before
            self._stopping.release()
        if self._task is not None and self._task.ident != threading.get_ident():
            self._task.wait(2)

    def _run(self) -> None:
        while guard.on and not self._stopping.acquire(timeout=self._period):
            self._tick()

    @safely
    def _tick(self) -> None:
        _poll_queues()
        _post_training(self._recorder)
        now, has_moved = time.monotonic(), self._recorder.count != self._calls
        if has_moved:
            self._moved_at, self._calls = now, self._recorder.count
        # Each waking takes the GIL from the script, but queued calls are seen to end only here.
        self._period = _PERIOD_IN_MOTION if has_moved and not completion.queues.is_used else _PERIOD
        is_quiet = now - self._moved_at >= _QUIET_AFTER
        # A job that is making calls needs no proof of a deadlock, so its threads are not read.
        self._other_threads = not is_quiet or self._look_at_threads(now) is not False
        if not is_quiet:
            self._abandoned.clear()
        if not CALLS.is_on:
            for slot in [
                *self._recorder.slots_in(view.BLOCKED),
                *self._recorder.slots_in(view.QUEUED),
            ]:
                self._recorder.give_up(slot)
        if guard.status.uncaught is None and not threading.main_thread().is_alive():
            error = exceptions.that_ended_the_script()
            if error is not None:  # other threads keep the process from exiting
                guard.status.uncaught = exceptions.describe(error)
                guard.publish_status()
        self.beat()
        self.deliver()
        self.monitor.revive(is_needed=not has_moved)

    @_THREADS
    def _look_at_threads(self, now: float) -> bool:
        """Post the stacks, and return whether a thread that is not waiting could make a call."""
        recorder, threads_by_frame = self._recorder, threads.by_frame()
        waiters = {
            slot: threads_by_frame.get(recorder.waiting_frames[slot])
            for slot in recorder.slots_in(view.BLOCKED)
        }
        # An exception from a signal handler can leave a call marked as blocked.
        abandoned = {slot for slot, thread in waiters.items() if thread is None}
        for slot in abandoned & self._abandoned:
            recorder.give_up(slot)
        self._abandoned = abandoned
        if self._stacks_at <= self._moved_at or now - self._stacks_at > _STACKS_EVERY:
            self._publish_stacks()
        waiting = {thread for thread in waiters.values() if thread is not None}
        waiting.update(this.thread for this in list(ddp_backward.running) if this.is_waiting)
        return threads.others_could_call(waiting, set(groups.backend_threads))

    def _publish_stacks(self) -> None:
        stacks = threads.stacks()
        self._stacks_at = stacks.at
        if not self._writer.publish(layout.STACKS_AREA, stacks):
            main_only = dataclasses.replace(stacks, threads=stacks.threads[:1])
            self._writer.publish(layout.STACKS_AREA, main_only)

    def refresh(self) -> None:
        """From any thread that is about to ask for a verdict."""
        _poll_queues()
        _post_training(self._recorder, at_once=True)
        self.beat()
        self.monitor.revive()

    def beat(self) -> None:
        with self._beating:
            now = time.monotonic()
            if now - self._beat_at > _SUSPENDED_AFTER:
                self._awake_since = now
            self._beat_at = now
            heartbeat_data = layout.HEARTBEAT.pack(
                now,
                time.time(),
                self._awake_since,
                completion.queues.progress_at,
                self._task.native_id if self._task and signals.can_dump() else 0,
                self._other_threads,
                bool(guard.callbacks),
            )
            self._recorder.ring[layout.HEARTBEAT_AT : layout.HEARTBEAT_AT + len(heartbeat_data)] = (
                heartbeat_data
            )

    def deliver(self, patience: float = 0.0) -> None:
        """Pass new findings to the callbacks, and wait up to `patience` for those to return."""
        with self._delivering:
            news = self._events.new_events()
            if news:
                earlier = self._callbacks
                self._callbacks = threading.Thread(
                    target=self._call_back,
                    args=(earlier, news, self._events.offset),
                    name=threads.CALLBACK_THREAD,
                    daemon=True,
                )
                has_findings = any(event.kind == events.FINDING for event in news)
                if (has_findings and guard.callbacks) or (earlier and earlier.is_alive()):
                    self._start_or_run(self._callbacks)
                else:
                    self._callbacks.run()
            callbacks = self._callbacks
        if (
            patience
            and callbacks
            and callbacks.is_alive()
            and callbacks.ident != threading.get_ident()
        ):
            callbacks.join(patience)

    @staticmethod
    def _start_or_run(thread: threading.Thread) -> None:
        try:
            thread.start()
        except RuntimeError:  # the interpreter is shutting down
            thread.run()

    def _call_back(
        self, earlier: threading.Thread | None, news: list[events.Event], offset: int
    ) -> None:
        if earlier and earlier.is_alive():
            earlier.join()
        for finding in [e.finding for e in news if e.kind == events.FINDING and e.finding]:
            for callback in list(guard.callbacks):
                try:
                    callback(finding)
                except BaseException as error:
                    warn(f"an on_finding callback raised {describe_fault(error)}")
        for event in news if guard.heartbeat is self else ():
            _note_event(event)
        self._writer.put(layout.DELIVERED_AT, offset)


def _note_event(event: events.Event) -> None:
    """Keep the findings that a failed call, or the next one, is to raise."""
    finding = event.finding
    if event.kind == events.FINDING and finding and finding.severity == ERROR:
        guard.error = guard.error or finding
    elif event.kind == events.STOPPING:
        guard.verdict = guard.verdict or finding
    elif event.kind == events.SUSPECTED:
        guard.suspicion = finding
    elif event.kind == events.RECOVERED and events.ends_suspicion(event, guard.suspicion):
        guard.suspicion = None
