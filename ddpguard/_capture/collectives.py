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

from ddpguard._capture import completion, devices, groups, signatures, torch_access
from ddpguard._capture.failsafe import CALLS
from ddpguard._capture.guard import guard
from ddpguard._capture.patching import patch, patch_everywhere
from ddpguard._capture.recorder import Encoded, Stream, Ticket
from ddpguard._record import view

_works: dict[int, tuple[Any, Sequence[Ticket]]] = {}
_UNREADABLE = object()  # most likely torch is about to refuse these arguments
_work_classes: set[type] = set()
muted: set[int] = set()  # threads whose calls stand in for ones that the guard does not see


def begin(
    state: groups.GroupState,
    stream: Stream,
    encoded: Encoded,
    device: Any,
    frame: FrameType,
    flags: int = 0,
    site: int = 0,
    lane: int = 0,
) -> Ticket | None:
    """Record a call on `device`, a torch.device or None. `frame` is that of its wrapper."""
    recorder = state.recorder
    index = -1
    if stream.channel.queued and device is not None and device.type == "cuda":  # `type` is slow
        index = device.index if device.index is not None else -1
        if index >= 0 and torch_access.torch().cuda.is_initialized():
            if torch_access.is_capturing_graph():  # its replays will go unseen
                guard.mark_opaque(stream.channel.family)
                return None
            lane = completion.stream_lane(index)
        if not state.checked_device and index >= 0 and stream.channel.backend == "nccl":
            state.checked_device = True
            devices.commit(index, "an NCCL call", state.name)
    ticket = recorder.begin(stream, encoded, site or recorder.site(frame), lane, flags, id(frame))
    ticket.device, ticket.lane = index, lane
    if recorder.spans is not None:
        completion.start_timing(ticket)
    return ticket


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
        guard.mark_opaque(stream.channel.family)
    flags = _timeout_flags(args, kwargs) if method.op == "monitored_barrier" else 0
    if state.batch is not None:
        # NCCL may build its communicator here, which needs the whole group and not the peer's call.
        flags |= view.BOUNDED
    ticket = begin(state, stream, encoded, device, frame, flags)
    if ticket is None:
        return None
    stream.issuer = thread
    ticket.uncertain = method.rooted or stream.channel.target is not None
    return ticket, state


def _timeout_flags(args: Any, kwargs: Any) -> int:
    """Return the flags for a wait with these arguments, which may hold a timeout."""
    limit = next((v for v in (*args, *kwargs.values()) if isinstance(v, (timedelta, float))), None)
    seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
    if not seconds:
        return 0
    return view.BOUNDED | (view.SHORT_TIMEOUT if seconds <= view.RECOVERY_TAKES else 0)


def _is_placeholder(tensor: Any) -> bool:
    return type(tensor).__name__ != "Tensor" and torch_access.is_placeholder(tensor)


def _operands(
    method: signatures.Method, state: groups.GroupState, args: Any, kwargs: Any
) -> tuple[list[Any], Any]:
    if method.tensors is not None:
        index = method.tensors
        value = args[index] if index < len(args) else kwargs[method.parameters[index]]
        tensors = signatures.flatten(value)
        return tensors, tensors[0].device
    torch = torch_access.torch()
    options = args[0] if args else kwargs.get("opts")
    device = getattr(options, "device", None)
    if method.op == "barrier" and state.backend == "nccl":
        device = device if device is not None and device.type == "cuda" else torch.device("cuda")
    elif not state.backends or device is None:
        device = torch.device("cpu")
    # NCCL picks the device of a barrier by itself, so the guard cannot name one.
    return [], torch.device(device.type)


def _remember(work: Any, tickets: Sequence[Ticket]) -> None:
    key = id(work)
    if type(work) not in _work_classes:
        _hook_work_class(type(work))
    _works[key] = weakref.ref(work, lambda _: _works.pop(key, None)), tickets


@CALLS
def _issued(ticket: Ticket, state: groups.GroupState, work: Any, started: Any) -> None:
    channel = ticket.stream.channel
    if state.batch is not None:
        state.batch.append(ticket)
        ticket.mark(view.OPEN)
        ticket.clear_flags(view.BOUNDED)
    elif work is None:
        completion.settle([ticket], None, started)
    else:
        ticket.mark(view.OPEN)
        _remember(work, (ticket,))
        if channel.queued and ticket.device < 0 and channel.backend != "nccl":
            completion.keep_latest_work(ticket.stream, work)


def _wrap_method(method: signatures.Method, original: Any) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        begun = _begin_method(method, self, args, kwargs, sys._getframe())
        if begun is None or begun is _UNREADABLE:
            work = original(self, *args, **kwargs)
            if begun is not None:
                CALLS(guard.mark_opaque)("*")
            return work
        ticket, state = begun
        started = completion.start_marker(ticket) if ticket.device >= 0 else None
        try:
            work = original(self, *args, **kwargs)
        except BaseException as error:
            ticket.stream.issuer = 0
            completion.fail([ticket], error, issuing=method.op != "monitored_barrier")
            raise
        ticket.stream.issuer = 0
        _issued(ticket, state, work, started)
        return work

    return call


@CALLS
def _swap_batch(group: Any, batch: list[Ticket] | None) -> list[Ticket] | None:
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
        tickets = _swap_batch(self, None) or []
        started = completion.start_marker(tickets[0]) if tickets else None
        _mark(tickets, view.BLOCKED, id(sys._getframe()))  # NCCL connects to new peers here
        try:
            work = original(self, *args, **kwargs)
        except BaseException as error:
            completion.fail(tickets, error)
            raise
        _mark(tickets, view.OPEN)
        if tickets and work is None:
            completion.settle(tickets, None, started)
        elif tickets:
            CALLS(_remember)(work, tickets)
        return work

    return end


@CALLS
def _mark(tickets: Sequence[Ticket], state: int, frame_id: int = 0) -> None:
    for ticket in tickets:
        ticket.block_in(frame_id)
        ticket.mark(state)


@CALLS
def begin_wait(
    tickets: Sequence[Ticket], frame: FrameType, args: Any = (), kwargs: Any = None
) -> None:
    """Record that `frame`, a wrapper's, is about to wait for these calls with these arguments."""
    thread, flags = (
        threading.get_ident(),
        _timeout_flags(args, kwargs or {}) if args or kwargs else 0,
    )
    for ticket in tickets:
        if ticket.state == view.FAILED:  # it is awaited again, perhaps with another timeout
            ticket.clear_flags(view.BOUNDED | view.SHORT_TIMEOUT)
        ticket.block_in(id(frame))
        ticket.await_in(thread, view.BLOCKED, flags)
    if tickets[0].recorder.spans is not None:
        completion.start_timing(tickets[0])


def _wrap_wait(original: Any) -> Any:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        entry = _works.pop(id(self), None)
        if entry is None:
            return original(self, *args, **kwargs)
        tickets = entry[1]
        begin_wait(tickets, sys._getframe(), args, kwargs)
        started = completion.start_marker(tickets[0]) if tickets[0].device >= 0 else None
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            _works[id(self)] = entry  # after a time limit of its own, it may be awaited again
            completion.fail(tickets, error)
            raise
        completion.settle(tickets, self, started)
        return result

    return wait


@CALLS
def _note_interest(work: Any, is_done: bool) -> None:
    for ticket in _works.get(id(work), (None, ()))[1]:
        if ticket.state in (view.OPEN, view.EXPECTED):
            ticket.mark(view.DONE if is_done else view.EXPECTED)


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
    root = torch_access.distributed().ProcessGroup
    for base in kind.__mro__:
        if issubclass(base, root):
            for name, method in signatures.METHODS.items():
                patch(base, name, functools.partial(_wrap_method, method))
            patch(base, torch_access.START_BATCH, _wrap_batch_start)
            patch(base, torch_access.END_BATCH, _wrap_batch_end)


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
    patch_everywhere(torch_access.c10d(), torch_access.TIME_ESTIMATOR, _wrap_estimator)
    _hook_group_class(torch_access.distributed().ProcessGroup)
    _hook_work_class(torch_access.work_class())
    groups.on_new_class.append(_hook_group_class)
