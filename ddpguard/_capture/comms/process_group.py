"""Hooks the methods of ProcessGroup and Work, which every Python-side call goes through."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from datetime import timedelta
from types import FrameType
from typing import Any, Iterator, Sequence

from ddpguard._capture import torch_compat
from ddpguard._capture.comms import completion, groups, signatures
from ddpguard._capture.core.failsafe import CALLS
from ddpguard._capture.core.patching import patch, patch_everywhere
from ddpguard._capture.core.recorder import CallHandle, ChannelCursor, Encoded
from ddpguard._capture.core.state import guard
from ddpguard._capture.process import devices
from ddpguard._model import view

_works: dict[int, tuple[Any, Sequence[CallHandle]]] = {}
_UNREADABLE = object()  # most likely torch is about to refuse these arguments
_work_classes: set[type] = set()
muted: set[int] = set()  # threads whose calls stand in for ones that the guard does not see


def begin(
    state: groups.GroupState,
    stream: ChannelCursor,
    encoded: Encoded,
    device: Any,
    frame: FrameType,
    flags: int = 0,
    site: int = 0,
    lane: int = 0,
) -> CallHandle | None:
    """Record a call on `device`, a torch.device or None. `frame` is that of its wrapper."""
    recorder = state.recorder
    index = -1
    if stream.channel.queued and device is not None and device.type == "cuda":  # `type` is slow
        index = device.index if device.index is not None else -1
        if index >= 0 and torch_compat.torch().cuda.is_initialized():
            if torch_compat.is_capturing_graph():  # its replays will go unseen
                guard.mark_incomplete(stream.channel.channel_group)
                return None
            lane = completion.stream_lane(index)
        if not state.checked_device and index >= 0 and stream.channel.backend == "nccl":
            state.checked_device = True
            devices.commit(index, "an NCCL call", state.name)
    handle = recorder.begin(stream, encoded, site or recorder.site(frame), lane, flags, id(frame))
    handle.device, handle.lane = index, lane
    if recorder.spans is not None:
        completion.start_timing(handle)
    return handle


@CALLS
def _begin_method(
    method: signatures.Method, group: Any, args: Any, kwargs: Any, frame: FrameType
) -> Any:
    recorder = guard.recorder
    thread = threading.get_ident()
    state = None if recorder is None or thread in muted else groups.state_of(recorder, group)
    if state is None:
        return None
    try:
        tensors, device = _operands(method, state, args, kwargs)
        kind = device.type
        if kind == "meta" or (tensors and _is_placeholder(tensors[0])):
            return None
        if method.op == "send" or method.op == "recv":
            named = {**dict(zip(method.parameters, args)), **kwargs}
            peer = named.get("dstRank", named.get("srcRank"))
            stream = state.message_stream(kind, peer, method.op == "send", named["tag"])
        else:
            stream = state.stream(kind)
        backend = stream.channel.backend if stream else ""
        if signatures.is_discarded(method.op, tensors, backend):
            return None
        encoded = signatures.of_call(method, tensors, args, kwargs, backend)
    except (AttributeError, IndexError, KeyError, TypeError):
        return _UNREADABLE
    if stream is None or stream.issuer == thread:  # a subclass is calling its own methods
        return None
    if stream.issuer:  # two threads race, so the backend may see another order
        guard.mark_incomplete(stream.channel.channel_group)
    flags = _timeout_flags(args, kwargs) if method.op == "monitored_barrier" else 0
    if state.batch is not None:
        # NCCL may build its communicator here, which needs the whole group and not the peer's call.
        flags |= view.BOUNDED
    handle = begin(state, stream, encoded, device, frame, flags)
    if handle is None:
        return None
    stream.issuer = thread
    handle.uncertain = method.rooted or stream.channel.target is not None
    return handle, state


def _timeout_flags(args: Any, kwargs: Any) -> int:
    """Return the flags for a wait with these arguments, which may hold a timeout."""
    limit = next((v for v in (*args, *kwargs.values()) if isinstance(v, (timedelta, float))), None)
    seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
    if not seconds:
        return 0
    return view.BOUNDED | (view.SHORT_TIMEOUT if seconds <= view.RECOVERY_TAKES else 0)


def _is_placeholder(tensor: Any) -> bool:
    return type(tensor).__name__ != "Tensor" and torch_compat.is_placeholder(tensor)


def _operands(
    method: signatures.Method, state: groups.GroupState, args: Any, kwargs: Any
) -> tuple[list[Any], Any]:
    if method.tensors is not None:
        index = method.tensors
        value = args[index] if index < len(args) else kwargs[method.parameters[index]]
        tensors = signatures.flatten(value)
        return tensors, tensors[0].device
    torch = torch_compat.torch()
    options = args[0] if args else kwargs.get("opts")
    device = getattr(options, "device", None)
    if method.op == "barrier" and state.backend == "nccl":
        device = device if device is not None and device.type == "cuda" else torch.device("cuda")
    elif not state.backends or device is None:
        device = torch.device("cpu")
    # NCCL picks the device of a barrier by itself, so the guard cannot name one.
    return [], torch.device(device.type)


def _remember(work: Any, handles: Sequence[CallHandle]) -> None:
    key = id(work)
    if type(work) not in _work_classes:
        _hook_work_class(type(work))
    _works[key] = weakref.ref(work, lambda _: _works.pop(key, None)), handles


@CALLS
def _issued(handle: CallHandle, state: groups.GroupState, work: Any, started: Any) -> None:
    channel = handle.stream.channel
    if state.batch is not None:
        state.batch.append(handle)
        handle.mark(view.OPEN)
        handle.clear_flags(view.BOUNDED)
    elif work is None:
        completion.mark_returned([handle], None, started)
    else:
        handle.mark(view.OPEN)
        _remember(work, (handle,))
        if channel.queued and handle.device < 0 and channel.backend != "nccl":
            completion.keep_latest_work(handle.stream, work)


def _wrap_method(method: signatures.Method, original: Any) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        begun = _begin_method(method, self, args, kwargs, sys._getframe())
        if begun is None or begun is _UNREADABLE:
            work = original(self, *args, **kwargs)
            if begun is not None:
                CALLS(guard.mark_incomplete)("*")
            return work
        handle, state = begun
        started = completion.start_marker(handle) if handle.device >= 0 else None
        try:
            work = original(self, *args, **kwargs)
        except BaseException as error:
            handle.stream.issuer = 0
            completion.fail([handle], error, issuing=method.op != "monitored_barrier")
            raise
        handle.stream.issuer = 0
        _issued(handle, state, work, started)
        return work

    return call


@CALLS
def _swap_batch(group: Any, batch: list[CallHandle] | None) -> list[CallHandle] | None:
    state = guard.recorder and groups.state_of(guard.recorder, group)
    if not state:
        return None
    earlier, state.batch = state.batch, batch
    return earlier


def _wrap_batch_start(original: Any) -> Any:
    def start(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _swap_batch(self, [])
        return result

    return start


def _wrap_batch_end(original: Any) -> Any:
    def end(self: Any, *args: Any, **kwargs: Any) -> Any:
        handles = _swap_batch(self, None) or []
        started = completion.start_marker(handles[0]) if handles else None
        _mark(handles, view.BLOCKED, id(sys._getframe()))  # NCCL connects to new peers here
        try:
            work = original(self, *args, **kwargs)
        except BaseException as error:
            completion.fail(handles, error)
            raise
        _mark(handles, view.OPEN)
        if handles and work is None:
            completion.mark_returned(handles, None, started)
        elif handles:
            CALLS(_remember)(work, handles)
        return work

    return end


@CALLS
def _mark(handles: Sequence[CallHandle], state: int, frame_id: int = 0) -> None:
    for handle in handles:
        handle.block_in(frame_id)
        handle.mark(state)


@CALLS
def begin_wait(
    handles: Sequence[CallHandle], frame: FrameType, args: Any = (), kwargs: Any = None
) -> None:
    """Record that `frame`, a wrapper's, is about to wait for these calls with these arguments."""
    thread, flags = (
        threading.get_ident(),
        _timeout_flags(args, kwargs or {}) if args or kwargs else 0,
    )
    for handle in handles:
        if handle.state == view.FAILED:  # it is awaited again, perhaps with another timeout
            handle.clear_flags(view.BOUNDED | view.SHORT_TIMEOUT)
        handle.block_in(id(frame))
        handle.await_in(thread, view.BLOCKED, flags)
    if handles[0].recorder.spans is not None:
        completion.start_timing(handles[0])


def _wrap_wait(original: Any) -> Any:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        entry = _works.pop(id(self), None)
        if entry is None:
            return original(self, *args, **kwargs)
        handles = entry[1]
        begin_wait(handles, sys._getframe(), args, kwargs)
        started = completion.start_marker(handles[0]) if handles[0].device >= 0 else None
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            _works[id(self)] = entry  # after a time limit of its own, it may be awaited again
            completion.fail(handles, error)
            raise
        completion.mark_returned(handles, self, started)
        return result

    return wait


@CALLS
def _note_interest(work: Any, is_done: bool) -> None:
    for handle in _works.get(id(work), (None, ()))[1]:
        if handle.state in (view.OPEN, view.EXPECTED):
            handle.mark(view.DONE if is_done else view.EXPECTED)


def _wrap_query(original: Any) -> Any:
    def query(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _note_interest(self, result is True)
        return result

    return query


def _hook_work_class(kind: type) -> None:
    _work_classes.add(kind)
    for base in kind.__mro__:
        patch(base, "wait", _wrap_wait)
        patch(base, "is_completed", _wrap_query)
        patch(base, "get_future", _wrap_query)


def _hook_group_class(kind: type) -> None:
    root = torch_compat.distributed().ProcessGroup
    for base in kind.__mro__:
        if issubclass(base, root):
            for name, method in signatures.METHODS.items():
                patch(base, name, functools.partial(_wrap_method, method))
            patch(base, torch_compat.START_BATCH, _wrap_batch_start)
            patch(base, torch_compat.END_BATCH, _wrap_batch_end)


def _wrap_estimator(original: Any) -> Any:
    """NCCL only simulates the calls that are made inside this context."""

    @contextlib.contextmanager
    def estimate(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with original(*args, **kwargs) as estimator:
            muted.add(threading.get_ident())
            try:
                yield estimator
            finally:
                muted.discard(threading.get_ident())

    return estimate


def install() -> None:
    patch_everywhere(torch_compat.c10d(), torch_compat.TIME_ESTIMATOR, _wrap_estimator)
    _hook_group_class(torch_compat.distributed().ProcessGroup)
    _hook_work_class(torch_compat.work_class())
    groups.on_new_class.append(_hook_group_class)
