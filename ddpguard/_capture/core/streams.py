"""Follows calls through a GPU's streams, by events that the heartbeat polls.

An event ahead of a call tells when the GPU has reached it, and one behind its wait tells when it
has ended. Holding the call's `Work` instead would hold its tensors.
"""

from __future__ import annotations

import time
from typing import Any, Callable, Sequence

from ddpguard._capture.core import accelerator
from ddpguard._capture.core.accelerator import Accelerator
from ddpguard._capture.torch_types import Device, Event

_POLL_EVERY, _MOST_EVENTS = 512, 16384  # events of one stream that are in use

Report = Callable[[Sequence[int]], None]


def number_of(stream_id: int, device: int) -> int:
    """Return a stream's number in the record. Every device's default stream has the id 0."""
    return (stream_id << 8 | device) + 1


class Stream:
    """One stream. Each marker is a number that is reported once the stream has passed it."""

    __slots__ = (
        "_markers",
        "_record",
        "_spare",
        "_streams",
        "after",
        "awaited",
        "device",
        "number",
        "of_torch",
    )

    def __init__(self, streams: Streams, of_torch: Any, stream_id: int, device: int) -> None:
        self.of_torch, self.number, self.device = of_torch, number_of(stream_id, device), device
        self.awaited = 0  # the index of the latest call that it waits for
        self.after = 0  # the same, of those that it waits for through the script's events
        self._streams, self._record = streams, streams.gpu.record
        self._markers: list[Any] = []  # each event, followed by its marker or a list of them
        self._spare: list[Event] = []

    @property
    def is_pending(self) -> bool:
        return bool(self._markers)

    def mark(self, marker: int | list[int]) -> None:
        try:
            event = self._spare.pop()
        except IndexError:
            event = self._another_event()
        if event is None:  # never take a call for stuck for want of an event
            self._streams.report(marker if isinstance(marker, list) else [marker])
        else:
            self._record(event, self.of_torch)
            self._markers += event, marker

    def _another_event(self) -> Any:
        count = len(self._markers) // 2
        if count and count % _POLL_EVERY == 0:
            self.poll()
        if self._spare:
            return self._spare.pop()
        return self._streams.gpu.new_event() if count < _MOST_EVENTS else None

    def poll(self) -> None:
        streams = self._streams
        with accelerator.querying(streams.gpu, self.device) as may_query:
            count = 2 * self._count_passed() if may_query else 0
            passed = self._markers[:count]
            del self._markers[:count]
        if passed or not may_query:  # a wait that is not being watched must not seem to age
            streams.progress_at = time.monotonic()
        flat: list[int] = []
        for marker in passed[1::2]:
            flat += marker if type(marker) is list else (marker,)
        streams.report(flat)
        self._spare += passed[::2]

    def _count_passed(self) -> int:
        """Return how many events it has passed. It runs in order, so a few queries tell."""
        low, high = 0, len(self._markers) // 2
        middle = high - 1
        while low < high:
            has_passed = self._streams.gpu.has_passed(self._markers[2 * middle])
            low, high = (middle + 1, high) if has_passed else (low, middle)
            middle = (low + high) // 2
        return low


class Streams:
    """The streams that this attempt has used. Any thread may call it, and none blocks."""

    gpu: Accelerator  # a process has one kind

    def __init__(self, report: Report) -> None:
        self.report = report
        self.progress_at = 0.0
        self.by_place: dict[tuple[int, int], Stream] = {}  # by id and device
        self.script_events: dict[int, int] = {}  # for each, the latest call that is ahead of it

    def all(self) -> list[Stream]:
        return list(self.by_place.values())

    def index_of(self, device: Device) -> int:
        """Return the index of a device whose streams can be followed, or else -1."""
        gpu = None if device.index is None else accelerator.of(device.type)
        if gpu is None or not gpu.is_initialized():  # a barrier may come before any tensor
            return -1
        self.gpu = gpu
        return device.index

    def current(self, device: int) -> Stream:
        place = self.gpu.stream_id(device), device
        return self.by_place.get(place) or self.add(self.gpu.current_stream(device), place)

    def add(self, of_torch: Any, place: tuple[int, int]) -> Stream:
        return self.by_place.setdefault(place, Stream(self, of_torch, *place))

    def poll(self) -> None:
        for stream in self.all():
            if stream.is_pending:
                stream.poll()

    def close(self) -> None:
        """Free the events now. Left to the garbage collector, they could end in a forked child."""
        self.by_place, self.report = {}, lambda _: None
