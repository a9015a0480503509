"""Knows when the script waits for its GPU outside any call: in `synchronize`, or in a copy."""

from __future__ import annotations

import dataclasses
import threading
import time
from types import FrameType
from typing import Any, Callable

from ddpguard._capture import torch_compat
from ddpguard._capture.comms import copies
from ddpguard._capture.comms.streams import Streams, number_of
from ddpguard._capture.core import accelerator
from ddpguard._capture.core.failsafe import Check
from ddpguard._capture.core.patching import Function, Wrap
from ddpguard._capture.core.state import guard
from ddpguard._model import facts

_WAITS = Check("the record of waits for the GPU")


class _MainStream:
    """The main thread's current stream, which no other thread can ask torch for."""

    id = 0


class GpuWaits:
    def __init__(self) -> None:
        self.synchronizing: tuple[facts.GpuWait, float] | None = None  # and since when

    def current(self, main: FrameType | None, calls: int, now: float) -> facts.GpuWait | None:
        """Return the wait, if there is one. Only the heartbeat calls it."""
        found = self.synchronizing or _copy(main, calls, now)
        if found is None:
            return None
        wait, since = found
        stream = guard.attempt.part(Streams).by_number.get(wait.stream)
        return dataclasses.replace(wait, after=stream.after if stream else 0, seconds=now - since)


@_WAITS
def _copy(main: FrameType | None, calls: int, now: float) -> tuple[facts.GpuWait, float] | None:
    devices = {placement.ordinal for placement in guard.status.devices.placements}
    devices.update(stream.device for stream in list(guard.attempt.part(Streams).by_number.values()))
    stream_id = guard.process.part(_MainStream).id
    if main is None or len(devices) != 1:  # it could be for another GPU
        return None
    found, device = copies.under_way(main, now), devices.pop()
    if found is None:
        return None
    return facts.GpuWait(found[0], device, number_of(stream_id, device), calls), found[1]


@_WAITS
def after_set_stream(*_: object, **__: object) -> None:
    if threading.get_ident() == threading.main_thread().ident:
        device = torch_compat.current_cuda_device()
        guard.process.part(_MainStream).id = accelerator.cuda().stream_id(device)


@_WAITS
def _begin(place: Callable[..., tuple[int, int]], *args: Any) -> GpuWaits | None:
    recorder, thread = guard.recorder, threading.get_ident()
    if recorder is None:
        return None
    if thread not in recorder.main_threads:
        if torch_compat.autograd.current_task() == -1:
            return None
        recorder.autograd_threads.add(thread)
    waits = guard.attempt.part(GpuWaits)
    waits.synchronizing = (
        facts.GpuWait("synchronize", *place(*args), recorder.count),
        time.monotonic(),
    )
    return waits


def _synchronizing(place: Callable[..., tuple[int, int]]) -> Wrap:
    """Return a wrapper. From the call's arguments, `place` gives the device and the stream."""

    def wrap(original: Function) -> Function:
        def synchronize(*args: Any) -> Any:
            waits = _begin(place, *args)
            try:
                return original(*args)
            finally:
                if waits is not None:
                    waits.synchronizing = None

        return synchronize

    return wrap


def _of_stream(stream: Any) -> tuple[int, int]:
    return stream.device.index, number_of(stream.cuda_stream, stream.device.index)


wrap_cuda_synchronize = _synchronizing(lambda: (torch_compat.current_cuda_device(), 0))
wrap_accelerator_synchronize = _synchronizing(lambda device: (device, 0))
wrap_stream_synchronize = _synchronizing(_of_stream)
