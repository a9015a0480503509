"""Follows calls through a GPU's streams, by events that the heartbeat polls.

An event ahead of a call tells when the GPU has reached it, and one behind its wait tells when it
has ended. Holding the call's `Work` instead would hold its tensors.
"""

from __future__ import annotations

import time
from typing import Any, Sequence, Tuple

from ddpguard._capture import torch_compat
from ddpguard._capture.core import accelerator
from ddpguard._capture.core.accelerator import Accelerator
from ddpguard._capture.core.failsafe import Check
from ddpguard._capture.core.recorder import CallHandle
from ddpguard._capture.core.state import guard
from ddpguard._capture.torch_types import Device, Event
from ddpguard._model import view
from ddpguard._record.layout import BEGUN_OFFSET, HOLDS_OFFSET

_POLL_AFTER, _MOST_EVENTS = 512, 16384  # events of one stream that are in use
_MOST_SPANS = _MOST_SCRIPT_EVENTS = 4096
_ENDED = -1

_JOINS = Check("the following of events between streams")

_Marker = Tuple[Event, Sequence[CallHandle], int]  # with the flag that it sets, or _ENDED


def number_of(stream_id: int, device: int) -> int:
    """Return a stream's number in the record. Every device's default stream has the id 0."""
    return (stream_id << 8 | device) + 1


class Stream:
    __slots__ = ("after", "awaited", "device", "markers", "number", "of_torch", "spare")

    def __init__(self, of_torch: Any, number: int, device: int) -> None:
        self.of_torch, self.number, self.device = of_torch, number, device
        self.markers: list[_Marker] = []
        self.spare: list[Event] = []
        self.awaited = 0  # the index of the latest call that it waits for
        self.after = 0  # the same, of those that it waits for through the script's events


class Streams:
    """The streams that this attempt's calls have used. Any thread may call it, and none blocks."""

    gpu: Accelerator  # a process has one kind

    def __init__(self) -> None:
        self.progress_at = 0.0
        self.by_number: dict[int, Stream] = {}
        self.script_events: dict[int, int] = {}  # for each, the latest call that is ahead of it
        self._indices: dict[Device, int] = {}

    @property
    def has_pending(self) -> bool:
        return any(stream.markers for stream in list(self.by_number.values()))

    def index_of(self, device: Device) -> int:
        """Return the index of a device whose streams can be followed, or else -1."""
        index = self._indices.get(device)
        if index is None:
            gpu = None if device.index is None else accelerator.of(device.type)
            if gpu is None or not gpu.is_initialized():  # a barrier may come before any tensor
                return -1
            self.gpu, index = gpu, self._indices.setdefault(device, device.index)
        return index

    def current(self, device: int) -> Stream:
        number = number_of(self.gpu.stream_id(device), device)
        return self.by_number.get(number) or self.add(
            self.gpu.current_stream(device), number, device
        )

    def add(self, of_torch: Any, number: int, device: int) -> Stream:
        return self.by_number.setdefault(number, Stream(of_torch, number, device))

    def mark_start(self, stream: Stream, handles: Sequence[CallHandle]) -> None:
        self._mark(stream, handles, BEGUN_OFFSET)

    def mark_wait(self, handles: Sequence[CallHandle]) -> None:
        """Learn when the current stream gets to the wait that is about to be queued."""
        if not self.gpu.is_capturing():
            self._mark(self.current(handles[0].device), handles, HOLDS_OFFSET)

    def mark_end(self, handles: Sequence[CallHandle]) -> None:
        """Record that the current stream now waits for these calls."""
        stream = self.current(handles[0].device)
        for handle in handles:
            handle.await_in(stream.number, view.QUEUED)
        stream.awaited = max(stream.awaited, handles[0].index)
        self._mark(stream, handles, _ENDED)

    def _mark(self, stream: Stream, handles: Sequence[CallHandle], flag: int) -> None:
        markers = stream.markers
        if not stream.spare and markers and len(markers) % _POLL_AFTER == 0:
            self._drain(stream)
        if len(markers) >= _MOST_EVENTS:  # never take a call for stuck for want of an event
            _pass(handles, flag)
            return
        try:
            event = stream.spare.pop()
        except IndexError:
            event = self.gpu.new_event()
        self.gpu.record(event, stream.of_torch)
        markers.append((event, handles, flag))

    def poll(self) -> None:
        for stream in list(self.by_number.values()):
            if stream.markers:
                self._drain(stream)

    def _drain(self, stream: Stream) -> None:
        with accelerator.querying(self.gpu, stream.device) as may_query:
            count = _count_passed(self.gpu, stream.markers) if may_query else 0
            passed = stream.markers[:count]
            del stream.markers[:count]
        for event, handles, flag in passed:
            _pass(handles, flag)
            stream.spare.append(event)
        if passed or not may_query:  # a wait that is not being watched must not seem to age
            self.progress_at = time.monotonic()


def _pass(handles: Sequence[CallHandle], flag: int) -> None:
    for handle in handles:
        if flag != _ENDED:
            handle.set_on_gpu(flag, True)
        elif handle.state == view.QUEUED:
            handle.mark(view.DONE)


def _count_passed(gpu: Accelerator, markers: list[_Marker]) -> int:
    """Return how many the stream has passed. It runs in order, so a few queries tell."""
    low, high = 0, len(markers)
    middle = high - 1
    while low < high:
        low, high = (middle + 1, high) if gpu.has_passed(markers[middle][0]) else (low, middle)
        middle = (low + high) // 2
    return low


def _stream_of(streams: Streams, given: Any) -> Stream | None:
    if given is None:
        return streams.current(torch_compat.current_cuda_device())
    stream_id = getattr(given, "cuda_stream", None)
    if stream_id is None:
        return None
    device = getattr(given, "device_index", None)
    device = given.device.index if device is None else device
    number = number_of(stream_id, device)
    return streams.by_number.get(number) or streams.add(given, number, device)


@_JOINS
def after_event_record(_: object, event: Event, stream: Any = None) -> None:
    streams = guard.attempt.part(Streams)
    if streams.by_number:
        known, ahead = _stream_of(streams, stream), streams.script_events
        if len(ahead) >= _MOST_SCRIPT_EVENTS:
            ahead.clear()
        ahead[event.cuda_event] = max(known.awaited, known.after) if known else 0


@_JOINS
def after_event_wait(_: object, event: Event, stream: Any = None) -> None:
    streams = guard.attempt.part(Streams)
    ahead = streams.script_events.get(event.cuda_event)
    if ahead and (known := _stream_of(streams, stream)):
        known.after = max(known.after, ahead)


def start_timing(handle: CallHandle) -> None:
    if handle.device >= 0:
        gpu = guard.attempt.part(Streams).gpu
        if not gpu.is_capturing():
            handle.started = accelerator.record_event(gpu, handle.device, enable_timing=True)


def end_timing(handle: CallHandle) -> None:
    started, handle.started, spans = handle.started, None, handle.recorder.spans
    if started is not None and spans is not None and len(spans) < _MOST_SPANS:
        gpu = guard.attempt.part(Streams).gpu
        spans.append((started, accelerator.record_event(gpu, handle.device, enable_timing=True)))
