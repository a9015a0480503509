"""Records the start of a call or of a wait, for every kind of hook. Nothing here blocks."""

from __future__ import annotations

import contextlib
import threading
from datetime import timedelta
from types import FrameType
from typing import Iterable, Iterator, Sequence, Set

from ddpguard._capture.comms import streams
from ddpguard._capture.core import events
from ddpguard._capture.core.failsafe import CALLS, Check
from ddpguard._capture.core.group_state import GroupState
from ddpguard._capture.core.recorder import CallHandle, ChannelCursor, Encoded, Recorder
from ddpguard._capture.core.state import guard
from ddpguard._capture.torch_types import Device
from ddpguard._model import view
from ddpguard._record import layout

_LINES = Check("the recording of each call's line")


class _MutedThreads(Set[int]):
    """The threads whose calls are not recorded just now."""


def is_muted() -> bool:
    return threading.get_ident() in guard.attempt.part(_MutedThreads)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Leave out the calls that this thread makes inside the context."""
    threads = guard.attempt.part(_MutedThreads)
    threads.add(threading.get_ident())
    try:
        yield
    finally:
        threads.discard(threading.get_ident())


@_LINES
def _number(recorder: Recorder, frame: FrameType) -> int:
    return recorder.sites.number(frame)


def site_of(recorder: Recorder, frame: FrameType) -> int:
    """Return the number of the call stack that ends in `frame`, or 0 if it is unknown."""
    return _number(recorder, frame) or 0


def begin(
    group: GroupState,
    cursor: ChannelCursor | None,
    encoded: Encoded,
    device: Device,
    frame: FrameType,
    flags: int = 0,
    site: int = 0,
    waiter: int = 0,
) -> CallHandle | None:
    """Record a call on `device`. `frame` is that of its wrapper.

    `waiter` is the thread that it holds until it has ended, even if a GPU runs it.
    """
    if cursor is None:
        return None
    recorder, gpus = group.recorder, guard.attempt.part(streams.Streams)
    index = gpus.index_of(device) if cursor.channel.queued else -1
    if index < 0:
        site = site or site_of(recorder, frame)
        return recorder.begin(cursor, encoded, site, waiter, flags, id(frame))
    if gpus.gpu.is_capturing():  # its replays will go unseen
        guard.mark_incomplete(cursor.channel.channel_group)
        return None
    if cursor.gpu != index:
        _note_gpu(group, cursor, index)
    stream, batch, site = gpus.current(index), group.batch, site or site_of(recorder, frame)
    handle = recorder.begin(cursor, encoded, site, waiter or stream.number, flags, id(frame))
    if batch is None:
        handle.put_on_gpu(index, stream.number, stream.after, 0)
        gpus.mark_start(stream, (handle,))
    else:
        handle.put_on_gpu(index, stream.number, stream.after, (batch or [handle])[0].index)
    if recorder.spans is not None:
        streams.start_timing(handle)
    return handle


def _note_gpu(group: GroupState, cursor: ChannelCursor, index: int) -> None:
    cursor.gpu, channel = index, cursor.channel
    group.used_gpus.add(index)
    if channel.backend == "nccl":
        name = channel.communicator or channel.key
        events.device_used.emit(events.DeviceUse(index, "an NCCL call", name))


def timeout_flags(arguments: Iterable[object], is_zero_a_limit: bool = False) -> int:
    """Return the flags for a wait with these arguments, one of which may be a timeout."""
    limit = next((each for each in arguments if isinstance(each, (timedelta, float))), 0.0)
    seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
    if not seconds and not is_zero_a_limit:
        return 0
    return view.BOUNDED | (view.SHORT_TIMEOUT if seconds <= view.RECOVERY_TAKES else 0)


def mark_open(handles: Sequence[CallHandle]) -> None:
    """Record that these calls have been issued, and that nothing waits for them yet."""
    for handle in handles:
        if handle.device >= 0:
            handle.set_on_gpu(layout.HOLDS_OFFSET, False)
        handle.mark(view.OPEN)


@CALLS
def begin_wait(
    handles: Sequence[CallHandle], frame: FrameType, arguments: Sequence[object] = ()
) -> None:
    """Record that `frame`, a wrapper's, is about to wait for these calls with these arguments."""
    thread, flags = threading.get_ident(), timeout_flags(arguments) if arguments else 0
    for handle in handles:
        if handle.state == view.FAILED:  # it is awaited again, perhaps with another timeout
            handle.clear_flags(view.BOUNDED | view.SHORT_TIMEOUT)
        handle.block_in(id(frame))
        handle.await_in(thread, view.BLOCKED, flags)
    if handles[0].device >= 0:
        guard.attempt.part(streams.Streams).mark_wait(handles)
        if handles[0].recorder.spans is not None:
            streams.start_timing(handles[0])
