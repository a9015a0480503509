"""Maps process groups to channels, and records their creation."""

from __future__ import annotations

import dataclasses
import re
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable

from ddpguard._capture import torch_compat
from ddpguard._capture.comms import completion, group_names
from ddpguard._capture.core import callsites
from ddpguard._capture.core.failsafe import CALLS
from ddpguard._capture.core.patching import by_name, patch, patch_everywhere
from ddpguard._capture.core.recorder import CallHandle, ChannelCursor, Encoded, Recorder, encode
from ddpguard._capture.core.state import guard
from ddpguard._model import facts, view
from ddpguard._model.ranks import format_ranges

_HOST_BLOCKING = ("gloo", "mpi")
PRETEND_BACKENDS = ("fake", "threaded")
_MOST_TAGS = 256
_NEW_GROUP = encode(view.Signature(view.NEW_GROUP))
_SPLIT_GROUP = encode(view.Signature("split_group"))

backend_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_asked_timeouts: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
on_new_class: list[Callable[[type], None]] = []


class GroupState:
    """It holds no reference to the group, whose end may be what frees its connections."""

    def __init__(self, recorder: Recorder, name: str, ranks: list[int], backend: str) -> None:
        self.recorder, self.name, self.ranks = recorder, name, ranks
        self.size, self.rank_ranges = len(ranks), format_ranges(ranks)
        backend = re.sub(r"\bnccl[\w-]*", "nccl", backend)  # its variants all behave alike
        pairs = [part.split(":") for part in backend.split(",") if ":" in part]
        self.backends = {device.strip(): kind.strip() for device, kind in pairs}
        self.backend = backend
        self.timeouts: dict[str, float | None] = {}
        self.batch: list[CallHandle] | None = None  # calls that will be handed over together
        self.checked_device = False
        self.is_lazy = True  # NCCL then has a communicator for each pair, besides the group's
        self._is_batching: bool | None = None  # whether messages have come in batches
        self.reference: Any = None
        self.collectives: dict[str, ChannelCursor | None] = {}
        self._messages: dict[tuple[object, ...], ChannelCursor | None] = {}

    def _channel(self, device: str, suffix: str = "", **ends: Any) -> facts.Channel:
        backend = self.backends.get(device, self.backend)
        return facts.Channel(
            f"{self.name}|{self.rank_ranges}|{backend}{suffix}",
            self.name,
            self.rank_ranges,
            backend,
            backend not in _HOST_BLOCKING,
            self.timeouts.get(device),
            **ends,
        )

    def stream(self, device: str) -> ChannelCursor | None:
        if device not in self.collectives:
            self.collectives[device] = self.recorder.stream(self._channel(device))
        return self.collectives[device]

    def message_stream(
        self, device: str, peer: int | None, sends: bool, tag: int
    ) -> ChannelCursor | None:
        if "ccl" in self.backends.get(device, self.backend):
            tag = 0  # NCCL and its kin ignore tags
            is_batched = self.batch is not None
            if self._is_batching not in (None, is_batched) and self.is_lazy:
                guard.mark_incomplete(
                    facts.message_channel_group(self.name)
                )  # the two have no common order
            self._is_batching = is_batched
        key = (device, peer, sends, tag)
        if key not in self._messages:
            if len(self._messages) >= _MOST_TAGS + 2 * self.size:
                guard.mark_incomplete(facts.message_channel_group(self.name))
                return None
            me, other = self.recorder.identity.rank, None if peer is None else self.ranks[peer]
            source, target = (me, other) if sends else (other, me)
            if source == target:
                return None
            suffix = f"|{source}>{target}|{tag}"
            channel = self._channel(device, suffix, source=source, target=target, tag=tag)
            self._messages[key] = self.recorder.stream(channel)
        return self._messages[key]

    def read_timeouts(self, group: Any) -> None:
        asked = _asked_timeouts.get(group)
        self.timeouts = {
            kind: torch_compat.group_timeout(group, kind) or asked for kind in ("cpu", "cuda")
        }
        messages = ((str(key[0]), stream) for key, stream in self._messages.items())
        for device, stream in [*self.collectives.items(), *messages]:
            if stream is not None:
                self.recorder.set_timeout(stream, self.timeouts.get(device))


def state_of(recorder: Recorder, group: Any) -> GroupState | None:
    """Return None for a group whose calls are not recorded."""
    state: GroupState | None = recorder.groups.get(id(group))
    if state is not None:
        return state
    described = torch_compat.describe_group(group)
    if described is None or described[2] in PRETEND_BACKENDS:
        return None
    torchs_name, ranks, backend = described
    identity = recorder.identity
    name = group_names.name_of(group, torchs_name, ranks, identity.rank, identity.world_size)
    if name is None:
        guard.note_unchecked("calls on a group that reaches outside this job are not recorded")
        return None
    state = GroupState(recorder, name, ranks, backend)
    state.is_lazy = getattr(group, "bound_device_id", None) is None
    state.read_timeouts(group)
    key, groups = id(group), recorder.groups
    state.reference = weakref.ref(group, lambda _: groups.pop(key, None))
    groups[key] = state
    return state


def is_written_in_python(group: Any) -> bool:
    """Then even the calls that torch issues from C++ are seen, through its own methods."""
    return type(group).__module__ not in (torch_compat.C10D, "torch._C._distributed_c10d")


def adopt_known_groups() -> None:
    """A backend written in Python brings its own class, which needs the hooks too."""
    for group in torch_compat.known_groups():
        for callback in on_new_class:
            callback(type(group))


def note_earlier_calls() -> None:
    """For groups that are older than the guard. The counts only show whether ranks are aligned."""
    group_names.name_earlier_groups()
    place = torch_compat.c10d().get_rank(), torch_compat.c10d().get_world_size()
    for group in torch_compat.known_groups()[:256]:
        described = torch_compat.describe_group(group)
        name = described and group_names.name_of(group, *described[:2], *place)
        if described and name:
            guard.status.adopted[f"{name}|{format_ranges(described[1])}"] = (
                torch_compat.calls_so_far(group)
            )


def _begin_creation(
    recorder: Recorder,
    channel: facts.Channel,
    frame: FrameType,
    call: Encoded = _NEW_GROUP,
    flags: int = 0,
) -> CallHandle | None:
    stream = recorder.stream(channel)
    if stream is None:
        return None
    return recorder.begin(stream, call, recorder.site(frame), 0, flags, id(frame))


def _creation_channel(name: str, ranks: list[int], limit: Any, backend: Any = "") -> facts.Channel:
    members, timeout = format_ranges(ranks), limit.total_seconds() if limit else None
    channel = facts.Channel(f"{name}|{members}|new", name, members, timeout=timeout)
    is_nccl = str(backend).startswith("nccl")
    return dataclasses.replace(channel, backend="nccl", queued=True) if is_nccl else channel


def _is_of_this_job(arguments: dict[str, Any]) -> bool:
    """Return whether a group is being built as `new_group` does it, on the job's own store."""
    c10d = torch_compat.c10d()
    if not c10d.is_initialized():  # it is the default group
        return True
    has_ranks = bool(torch_compat.group_request(arguments)[1])
    return has_ranks and arguments.get("store") is torch_compat.default_store()


@CALLS
def _before_creation(arguments: dict[str, Any], frame: FrameType) -> CallHandle | None:
    recorder = guard.recorder
    if recorder is None or guard.status.phase != facts.READY or not _is_of_this_job(arguments):
        return None
    name, ranks = torch_compat.group_request(arguments)
    if str(arguments.get("backend")) in PRETEND_BACKENDS:
        return None
    limit = arguments.get("timeout")
    group = facts.Group(
        name, format_ranges(ranks), _brief(callsites.here()), limit and limit.total_seconds()
    )
    recorder.writer.note(facts.NotesEntry(group=group), share=0.8)
    channel = _creation_channel(name, ranks, limit, arguments.get("backend"))
    return _begin_creation(recorder, channel, frame) if recorder.identity.rank in ranks else None


def _brief(site: facts.CallSite) -> facts.CallSite:
    """A large job creates thousands of groups."""
    return facts.CallSite(tuple(frame for frame in site.frames if frame.user)[:1], site.api)


@CALLS
def _after_creation(
    result: Any, arguments: dict[str, Any], threads_before: set[threading.Thread]
) -> None:
    backend_threads.update(set(threading.enumerate()) - threads_before)
    group = result[0] if isinstance(result, tuple) else result
    if not isinstance(group, torch_compat.distributed().ProcessGroup):  # this rank is no member
        return
    name = torch_compat.group_request(arguments)[0]
    group_names.note_created(group, name if _is_of_this_job(arguments) else None)
    if arguments.get("timeout"):
        _asked_timeouts[group] = arguments["timeout"].total_seconds()
    for callback in on_new_class:
        callback(type(group))


def _wrap_creation(original: Any) -> Any:
    def create(*args: Any, **kwargs: Any) -> Any:
        threads, arguments = set(threading.enumerate()), by_name(original, args, kwargs)
        handle = _before_creation(arguments, sys._getframe())
        result = completion.call_blocking(handle, original, args, kwargs)
        _after_creation(result, arguments, threads)
        return result

    return create


@CALLS
def _before_store_barrier(arguments: dict[str, Any], frame: FrameType) -> CallHandle | None:
    recorder = guard.recorder
    if recorder is None or guard.status.phase != facts.READY:
        return None
    world, is_set_up = recorder.identity.world_size, torch_compat.c10d().is_initialized()
    is_ours = is_set_up and arguments.get("store") is torch_compat.default_store()
    if not is_ours or arguments.get("rendezvous_count", world) != world:
        return None
    channel = _creation_channel("all", list(range(world)), arguments.get("timeout"))
    return _begin_creation(recorder, channel, frame)


def _wrap_store_barrier(original: Any) -> Any:
    def barrier(*args: Any, **kwargs: Any) -> Any:
        handle = _before_store_barrier(by_name(original, args, kwargs), sys._getframe())
        return completion.call_blocking(handle, original, args, kwargs)

    return barrier


@CALLS
def _before_split(arguments: dict[str, Any], frame: FrameType) -> CallHandle | None:
    recorder = guard.recorder
    parent = arguments.get("parent_pg") or torch_compat.distributed().group.WORLD
    state = recorder and parent and state_of(recorder, parent)
    if not recorder or not state:
        return None
    channel = _creation_channel(f"split of {state.name}", state.ranks, None, state.backend)
    # Only NCCL needs every rank of the parent, so this wait proves nothing.
    return _begin_creation(recorder, channel, frame, _SPLIT_GROUP, view.BOUNDED)


@CALLS
def note_derived(group: Any) -> None:
    if isinstance(group, torch_compat.distributed().ProcessGroup):
        group_names.note_derived(group)


def _wrap_split(original: Any) -> Any:
    def split(*args: Any, **kwargs: Any) -> Any:
        handle = _before_split(by_name(original, args, kwargs), sys._getframe())
        group = completion.call_blocking(handle, original, args, kwargs, may_refuse=True)
        note_derived(group)
        return group

    return split


@CALLS
def _read_timeouts() -> None:
    for state in list(guard.recorder.groups.values()) if guard.recorder else ():
        group = state.reference()
        if group is not None:
            state.read_timeouts(group)


def _wrap_set_timeout(original: Any) -> Any:
    def set_timeout(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _read_timeouts()
        return result

    return set_timeout


def install() -> None:
    c10d = torch_compat.c10d()
    patch_everywhere(c10d, torch_compat.GROUP_HELPER, _wrap_creation)
    patch(c10d, torch_compat.STORE_BARRIER, _wrap_store_barrier)
    patch_everywhere(c10d, "split_group", _wrap_split)
    patch_everywhere(c10d, torch_compat.SET_TIMEOUT, _wrap_set_timeout)
    patch_everywhere(c10d, "set_timeout", _wrap_set_timeout)
    patch(torch_compat.distributed().ProcessGroup, "set_timeout", _wrap_set_timeout)
