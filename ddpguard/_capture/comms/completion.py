"""What becomes of a recorded call: it returns, fails, or goes on in a backend's queue."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import re
import threading
import time
from typing import Any, Sequence

from ddpguard._capture import torch_compat
from ddpguard._capture.core import exceptions
from ddpguard._capture.core.failsafe import CALLS
from ddpguard._capture.core.patching import skipped_by_warnings
from ddpguard._capture.core.recorder import CallHandle, ChannelCursor
from ddpguard._capture.core.state import came_from_signal_handler, guard
from ddpguard._linux import background
from ddpguard._model import view
from ddpguard._model.errors import in_place_of

_MOST_PENDING = 4096
_RELAXED_CAPTURE_MODE = 2
_COMMUNICATION_FAILED = re.compile(r"NCCL (error|communicator)|socket|connection|broken pipe", re.I)


class Queues:
    """Follows queued calls by polling, in the watcher's thread. It never waits for a device.

    On CUDA a call is followed by an event behind it in the stream, since holding its `Work`
    would hold its tensors.
    """

    def __init__(self) -> None:
        self.progress_at = 0.0
        self._lanes: dict[tuple[int, int], collections.deque[Any]] = {}
        self._spare: dict[int, list[Any]] = collections.defaultdict(list)
        self._polling = threading.RLock()

    @property
    def is_used(self) -> bool:
        return bool(self._lanes)

    def event(self, device: int) -> Any:
        cuda = torch_compat.torch().cuda
        spare = self._spare[device]
        event = spare.pop() if spare else cuda.Event()
        event.record(cuda.current_stream(device))
        return event

    def follow(self, handles: Sequence[CallHandle], work: Any = None, started: Any = None) -> None:
        """`started` is an event ahead of calls that are not waiting until they begin to run."""
        device = handles[0].device
        if device >= 0:
            lane, marker = lane_of(handles[0]), self.event(device)
        else:
            lane, marker = threading.get_ident(), _if_it_completes(handles[0].stream, work)
        queue = self._lanes.setdefault((device, lane), collections.deque())
        if len(queue) >= _MOST_PENDING:
            self.poll()
        unknown = marker is None or len(queue) >= _MOST_PENDING
        state = view.DONE if unknown else view.QUEUED if started is None else view.EXPECTED
        for handle in handles:
            handle.await_in(
                lane, state, view.OTHER_STREAM if device >= 0 and handle.lane != lane else 0
            )
        if not unknown:
            queue.append((handles, marker, started))

    def poll(self) -> None:
        with self._polling:
            for (device, _), queue in list(self._lanes.items()):
                if queue and device >= 0:
                    prepare_polling(device)
                    self._drain(queue, device)
                elif queue:
                    for _ in range(len(queue)):  # without streams, any of them may finish first
                        self._drain(queue, device)
                        queue.rotate(-1)

    def _drain(self, queue: collections.deque[Any], device: int) -> None:
        while queue:
            handles, marker, started = queue[0]
            try:
                is_done = marker.query() if device >= 0 else marker.is_completed()
                if not is_done and started is not None and started.query():
                    queue[0] = (handles, marker, None)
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


def keep_latest_work(stream: ChannelCursor, work: Any) -> None:
    """Keep a queued backend's latest `Work`, and learn from the one before whether it reports."""
    if stream.last_work is not None:
        _if_it_completes(stream, None)
    stream.last_work = work


def _if_it_completes(stream: ChannelCursor, work: Any) -> Any:
    """Return the `Work` to poll, or None if the backend may never report that it has completed.

    One that implements only `wait` inherits an `is_completed` that is always false.
    """
    work = stream.last_work if work is None else work
    if work is not None and not stream.completes:
        with contextlib.suppress(RuntimeError):
            stream.completes = torch_compat.has_own_completion(work) or work.is_completed()
    return work if stream.completes else None


def prepare_polling(device: int) -> None:
    """Or a query would start a context on GPU 0, and spoil another thread's graph capture."""
    if background.is_background_thread(threading.get_ident()):
        torch_compat.select_device(device)
        _capture_mode_setter()(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))


@functools.lru_cache(maxsize=None)
def _capture_mode_setter() -> Any:
    if torch_compat.torch().version.hip:
        return ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode
    return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


queues = Queues()


def lane_of(handle: CallHandle) -> int:
    return stream_lane(handle.device) if handle.device >= 0 else threading.get_ident()


def stream_lane(device: int) -> int:
    return torch_compat.current_stream(device) + device + 1  # every default stream is 0


@CALLS
def start_marker(handle: CallHandle) -> Any:
    is_needed = handle.uncertain and handle.device >= 0 and not torch_compat.is_capturing_graph()
    return queues.event(handle.device) if is_needed else None


def _timing_event(device: int) -> Any:
    cuda = torch_compat.torch().cuda
    event = cuda.Event(enable_timing=True)
    event.record(cuda.current_stream(device))
    return event


def start_timing(handle: CallHandle) -> None:
    if handle.device >= 0 and not torch_compat.is_capturing_graph():
        handle.started = _timing_event(handle.device)


def _count_wait(handle: CallHandle) -> None:
    started, handle.started, spans = handle.started, None, handle.recorder.spans
    if handle.device < 0:
        handle.recorder.count_wait(handle)
    elif started is not None and spans is not None and len(spans) < _MOST_PENDING:
        spans.append((started, _timing_event(handle.device)))


@CALLS
def mark_returned(handles: Sequence[CallHandle], work: Any = None, started: Any = None) -> None:
    """The host has stopped waiting for these calls."""
    device, channel = handles[0].device, handles[0].stream.channel
    if device >= 0:
        goes_on = not torch_compat.is_capturing_graph()
    else:  # NCCL's barrier has no device of the caller's, and holds the host until it is done
        goes_on = channel.queued and channel.backend != "nccl"
    if goes_on or device < 0:
        _count_wait(handles[0])
    if goes_on:
        queues.follow(handles, work, started)
    else:
        for handle in handles:
            handle.mark(view.DONE)


@CALLS
def _verdict_on_failure(handles: Sequence[CallHandle], error: Exception, issuing: bool) -> Any:
    if issuing and _is_refusal(error):
        for handle in reversed(handles):
            handle.withdraw()
        return None
    for handle in handles:
        handle.mark(view.FAILED)
        handle.stream.is_in_doubt |= issuing
    exceptions.mark_from_backend(error)
    guard.status.failure = exceptions.describe_alone(error)
    guard.publish_status()
    return guard.ask_for_verdict() or guard.error or guard.suspicion


def _is_refusal(error: Exception) -> bool:
    """Whether torch turned down the arguments, as opposed to failing to communicate."""
    if any(kind.__name__ == "DistError" for kind in type(error).__mro__):
        return False
    # Old torch has only RuntimeError for both.
    return not isinstance(error, RuntimeError) or not _COMMUNICATION_FAILED.search(str(error))


@CALLS
def _interrupted(handles: Sequence[CallHandle], issuing: bool) -> None:
    """A signal's exception comes just before or after the backend's part, and tells neither."""
    for handle in handles:
        handle.mark(view.OPEN)
        if issuing:
            guard.mark_incomplete(handle.stream.channel.channel_group)


def fail(handles: Sequence[CallHandle], error: BaseException, issuing: bool = False) -> None:
    """Call it in the `except` block of a failed call. It raises if the guard knows why."""
    if not isinstance(error, Exception) or came_from_signal_handler(error):
        _interrupted(handles, issuing)
        return
    finding = _verdict_on_failure(handles, error, issuing)
    if finding is not None:
        typed = error
        with contextlib.suppress(Exception):
            typed = in_place_of(error, finding)
        raise typed.with_traceback(error.__traceback__) from None


@skipped_by_warnings
def call_blocking(
    handle: CallHandle | None, original: Any, args: Any, kwargs: Any, may_refuse: bool = False
) -> Any:
    """Call a function that communicates and waits inside torch.

    With `may_refuse`, a RuntimeError may also mean that torch turned down the arguments.
    """
    if handle is None:
        return original(*args, **kwargs)
    try:
        result = original(*args, **kwargs)
    except BaseException as error:
        fail([handle], error, issuing=may_refuse or not isinstance(error, RuntimeError))
        raise
    mark_returned([handle])
    return result
