"""Maps process groups to channels, and records their creation."""

from __future__ import annotations

import inspect
import re
import sys
import threading
import weakref
from typing import Any, Callable

from ddpguard._capture import completion, sites, torch_access
from ddpguard._capture.guard import guard, safely
from ddpguard._capture.patching import patch
from ddpguard._capture.recorder import Recorder, Stream, Ticket, encode
from ddpguard._ranks import fold
from ddpguard._record import facts, view

_HOST_BLOCKING = ("gloo", "mpi")
PRETEND_BACKENDS = ("fake", "threaded")
_MOST_TAGS = 256
_NEW_GROUP = encode(view.Signature(view.NEW_GROUP))

backend_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
on_new_class: list[Callable[[type], None]] = []


class GroupState:
    """It holds no reference to the group, whose end may be what frees its connections."""

    def __init__(self, recorder: Recorder, name: str, ranks: list[int], backend: str) -> None:
        self.recorder, self.name, self.ranks = recorder, name, ranks
        self.size, self.folded = len(ranks), fold(ranks)
        backend = re.sub(r"nccl(2|-lazy)", "nccl", backend)
        pairs = [part.split(":") for part in backend.split(",") if ":" in part]
        self.backends = {device.strip(): kind.strip() for device, kind in pairs}
        self.backend = backend
        self.timeouts: dict[str, float | None] = {}
        self.batch: list[Ticket] | None = None  # calls that will be handed over together
        self.checked_device = False
        self.reference: Any = None
        self.collectives: dict[str, Stream | None] = {}
        self._messages: dict[tuple[object, ...], Stream | None] = {}

    def _channel(self, device: str, suffix: str = "", **ends: Any) -> facts.Channel:
        backend = self.backends.get(device, self.backend)
        return facts.Channel(
            f"{self.name}|{self.folded}|{backend}{suffix}",
            self.name,
            self.folded,
            backend,
            backend not in _HOST_BLOCKING,
            self.timeouts.get(device),
            **ends,
        )

    def stream(self, device: str) -> Stream | None:
        if device not in self.collectives:
            self.collectives[device] = self.recorder.stream(self._channel(device))
        return self.collectives[device]

    def message_stream(self, device: str, peer: int | None, sends: bool, tag: int) -> Stream | None:
        if self.backends.get(device, self.backend) == "nccl":
            tag = 0  # NCCL ignores tags
        key = (device, peer, sends, tag)
        if key not in self._messages:
            if len(self._messages) >= _MOST_TAGS + 2 * self.size:
                guard.mark_opaque(facts.message_family(self.name))
                return None
            me, other = self.recorder.identity.rank, None if peer is None else self.ranks[peer]
            source, target = (me, other) if sends else (other, me)
            if source == target:
                return None
            suffix = f"|{source}>{target}|{tag}"
            channel = self._channel(device, suffix, source=source, target=target, tag=tag)
            self._messages[key] = self.recorder.stream(channel)
        return self._messages[key]


def state_of(recorder: Recorder, group: Any) -> GroupState | None:
    state: GroupState | None = recorder.groups.get(id(group))
    if state is not None:
        return state
    described = torch_access.describe_group(group)
    if described is None or described[2] in PRETEND_BACKENDS:
        return None
    state = GroupState(recorder, *described)
    state.timeouts = {kind: torch_access.group_timeout(group, kind) for kind in ("cpu", "cuda")}
    key, groups = id(group), recorder.groups
    state.reference = weakref.ref(group, lambda _: groups.pop(key, None))
    groups[key] = state
    return state


def is_written_in_python(group: Any) -> bool:
    """Then even the calls that torch issues from C++ are seen, through its own methods."""
    return type(group).__module__ not in (torch_access.C10D, "torch._C._distributed_c10d")


def adopt_known_groups() -> None:
    """A backend written in Python brings its own class, which needs the hooks too."""
    for group in torch_access.known_groups():
        for callback in on_new_class:
            callback(type(group))


def note_earlier_calls() -> None:
    """For groups that are older than the guard. The counts only show whether ranks are aligned."""
    for group in torch_access.known_groups()[:256]:
        described = torch_access.describe_group(group)
        if described is not None:
            key = f"{described[0]}|{fold(described[1])}"
            guard.status.adopted[key] = torch_access.calls_so_far(group)


def _begin_creation(recorder: Recorder, name: str, ranks: list[int], limit: Any) -> Ticket | None:
    timeout = limit.total_seconds() if limit else None
    members = fold(ranks)
    channel = facts.Channel(f"{name}|{members}|new", name, members, timeout=timeout)
    stream = recorder.stream(channel)
    return recorder.begin(stream, _NEW_GROUP, recorder.site(sys._getframe())) if stream else None


@safely
def _before_creation(original: Any, args: Any, kwargs: Any) -> Ticket | None:
    recorder = guard.recorder
    if recorder is None or guard.status.phase != facts.READY:
        return None
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    name, ranks = torch_access.group_request(arguments)
    if str(arguments.get("backend")) in PRETEND_BACKENDS:
        return None
    limit = arguments.get("timeout")
    group = facts.Group(name, fold(ranks), _brief(sites.here()), limit and limit.total_seconds())
    recorder.writer.note(facts.Note(group=group), share=0.8)
    is_member = recorder.identity.rank in ranks
    return _begin_creation(recorder, name, ranks, limit) if is_member else None


def _brief(site: facts.Site) -> facts.Site:
    """A large job creates thousands of groups."""
    return facts.Site(tuple(frame for frame in site.frames if frame.user)[:1], site.api)


@safely
def _after_creation(result: Any, threads_before: set[threading.Thread]) -> None:
    backend_threads.update(set(threading.enumerate()) - threads_before)
    for callback in on_new_class:
        callback(type(result[0] if isinstance(result, tuple) else result))


def _wrap_creation(original: Any) -> Any:
    def create(*args: Any, **kwargs: Any) -> Any:
        threads = set(threading.enumerate())
        ticket = _before_creation(original, args, kwargs)
        result = completion.call_blocking(ticket, original, args, kwargs)
        _after_creation(result, threads)
        return result

    return create


@safely
def _before_store_barrier(original: Any, args: Any, kwargs: Any) -> Ticket | None:
    recorder = guard.recorder
    if recorder is None or guard.status.phase != facts.READY:
        return None
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    world = recorder.identity.world_size
    if arguments.get("rendezvous_count", world) != world:
        return None
    return _begin_creation(recorder, "all", list(range(world)), arguments.get("timeout"))


def _wrap_store_barrier(original: Any) -> Any:
    def barrier(*args: Any, **kwargs: Any) -> Any:
        ticket = _before_store_barrier(original, args, kwargs)
        return completion.call_blocking(ticket, original, args, kwargs)

    return barrier


def install() -> None:
    patch(torch_access.c10d(), torch_access.GROUP_HELPER, _wrap_creation)
    patch(torch_access.c10d(), torch_access.STORE_BARRIER, _wrap_store_barrier)
