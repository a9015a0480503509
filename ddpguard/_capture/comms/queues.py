"""Follows calls that go on in a backend's queue after the host has stopped waiting."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from typing import Any, NamedTuple, Sequence

from ddpguard._capture import torch_compat
from ddpguard._capture.core.failsafe import CALLS
from ddpguard._capture.core.recorder import CallHandle, ChannelCursor
from ddpguard._capture.core.state import guard
from ddpguard._capture.torch_types import Event, Work
from ddpguard._model import view

_MOST_PENDING = 4096


class _Pending(NamedTuple):
    handles: Sequence[CallHandle]
    marker: Any  # a CUDA event behind the calls, or on another device their `Work`
    started: Any  # an event ahead of calls that are not waiting until they begin to run


class Queues:
    """The calls that have yet to complete. The heartbeat polls them, and never waits for a device.

    On CUDA a call is followed by an event behind it in the stream, since holding its `Work`
    would hold its tensors.
    """

    def __init__(self) -> None:
        self.progress_at = 0.0
        self._streams: dict[tuple[int, int], collections.deque[_Pending]] = {}
        self._spare: dict[int, list[Event]] = collections.defaultdict(list)
        self._polling = threading.RLock()

    @property
    def is_used(self) -> bool:
        return bool(self._streams)

    def event(self, device: int) -> Event:
        spare = self._spare[device]
        return torch_compat.record_event(device, spare.pop() if spare else None)

    def follow(
        self, handles: Sequence[CallHandle], work: Work | None = None, started: Event | None = None
    ) -> None:
        device = handles[0].device
        marker: object
        if device >= 0:
            stream, marker = current_stream(device), self.event(device)
        else:
            stream, marker = threading.get_ident(), _if_it_completes(handles[0].cursor, work)
        queue = self._streams.setdefault((device, stream), collections.deque())
        if len(queue) >= _MOST_PENDING:
            self.poll()
        is_unknown = marker is None or len(queue) >= _MOST_PENDING
        state = view.DONE if is_unknown else view.QUEUED if started is None else view.EXPECTED
        for handle in handles:
            is_elsewhere = device >= 0 and handle.stream != stream
            handle.await_in(stream, state, view.OTHER_STREAM if is_elsewhere else 0)
        if not is_unknown:
            queue.append(_Pending(handles, marker, started))

    def poll(self) -> None:
        with self._polling:
            for (device, _), queue in list(self._streams.items()):
                if queue and device >= 0:
                    torch_compat.prepare_polling(device)
                    self._drain(queue, device)
                elif queue:
                    for _ in range(len(queue)):  # without streams, any of them may finish first
                        self._drain(queue, device)
                        queue.rotate(-1)

    def _drain(self, queue: collections.deque[_Pending], device: int) -> None:
        while queue:
            handles, marker, started = queue[0]
            try:
                is_done = marker.query() if device >= 0 else marker.is_completed()
                if not is_done and started is not None and started.query():
                    queue[0] = _Pending(handles, marker, None)
                    for handle in handles:
                        handle.mark(view.QUEUED)
            except RuntimeError:  # the device has failed, and the script is about to hear of it
                is_done = True
            if not is_done:
                return
            queue.popleft()
            self.progress_at = time.monotonic()
            for handle in handles:
                if handle.state != view.FAILED:
                    handle.mark(view.DONE)
            if device >= 0:
                self._spare[device] += [marker] if started is None else [marker, started]


def keep_latest_work(cursor: ChannelCursor, work: Work) -> None:
    """Keep a queued backend's latest `Work`, and learn from the one before whether it reports."""
    _if_it_completes(cursor, None)
    cursor.last_work = work


def _if_it_completes(cursor: ChannelCursor, work: Work | None) -> Work | None:
    """Return the `Work` to poll, or None if the backend may never report that it has completed.

    One that implements only `wait` inherits an `is_completed` that is always false.
    """
    work = cursor.last_work if work is None else work
    if work is not None and not cursor.completes:
        with contextlib.suppress(RuntimeError):
            cursor.completes = torch_compat.has_own_completion(work) or work.is_completed()
    return work if cursor.completes else None


def current_stream(device: int) -> int:
    """Return a number for the device's current stream, which differs between devices."""
    return torch_compat.current_stream(device) + device + 1  # every default stream is 0


@CALLS
def start_marker(handle: CallHandle) -> Event | None:
    """Record an event ahead of a call on a GPU that may complete without every member."""
    is_needed = handle.uncertain and handle.device >= 0 and not torch_compat.is_capturing_graph()
    return guard.attempt.part(Queues).event(handle.device) if is_needed else None


def start_timing(handle: CallHandle) -> None:
    if handle.device >= 0 and not torch_compat.is_capturing_graph():
        handle.started = torch_compat.record_event(handle.device, enable_timing=True)


def end_timing(handle: CallHandle) -> None:
    started, handle.started, spans = handle.started, None, handle.recorder.spans
    if handle.device < 0:
        handle.recorder.count_wait(handle)
    elif started is not None and spans is not None and len(spans) < _MOST_PENDING:
        spans.append((started, torch_compat.record_event(handle.device, enable_timing=True)))
