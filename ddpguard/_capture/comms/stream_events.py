"""Sees the script's events, which put one stream's calls behind another's, as FSDP does.

A sharded model records thousands in each step, so these wrappers do their work without a call.
"""

from __future__ import annotations

from typing import Any

from ddpguard._capture import torch_compat
from ddpguard._capture.core.failsafe import Check
from ddpguard._capture.core.patching import Function
from ddpguard._capture.core.state import guard
from ddpguard._capture.core.streams import Stream, Streams

_MOST_EVENTS = 4096
_EVENTS = Check("the following of events between streams")


@_EVENTS
def _find(streams: Streams, given: Any) -> Stream | None:
    """Return a stream that is new, or was not given as one of `torch.cuda`."""
    if given is None:
        return streams.current(torch_compat.current_cuda_device())
    is_cuda = hasattr(given, "cuda_stream") and streams.gpu.kind == "cuda"
    return streams.add(given, (given.cuda_stream, given.device.index)) if is_cuda else None


def wrap_record(original: Function) -> Function:
    def record(self: Any, stream: Any = None) -> None:
        original(self, stream)
        recorder = guard.attempt.recorder
        if recorder is not None and (streams := recorder.streams).by_place:
            try:
                known: Stream | None = streams.by_place[stream.cuda_stream, stream.device_index]
            except (AttributeError, KeyError):
                known = _find(streams, stream)
            ahead = streams.script_events
            if len(ahead) >= _MOST_EVENTS:
                ahead.clear()
            ahead[self.cuda_event] = max(known.awaited, known.after) if known else 0

    return record


def wrap_wait(original: Function) -> Function:
    def wait(self: Any, stream: Any = None) -> None:
        original(self, stream)
        recorder = guard.attempt.recorder
        if recorder is not None and (ahead := recorder.streams.script_events.get(self.cuda_event)):
            try:
                known: Stream | None = recorder.streams.by_place[
                    stream.cuda_stream, stream.device_index
                ]
            except (AttributeError, KeyError):
                known = _find(recorder.streams, stream)
            if known is not None and ahead > known.after:
                known.after = ahead

    return wait
