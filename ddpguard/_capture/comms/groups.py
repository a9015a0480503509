"""Knows this attempt's process groups, by names on which all of their members agree."""

from __future__ import annotations

import collections
import functools
import re
import sys
import time
import weakref
from typing import Any

from ddpguard._capture import torch_compat
from ddpguard._capture.core import callsites, events
from ddpguard._capture.core.failsafe import CALLS
from ddpguard._capture.core.group_state import GroupState
from ddpguard._capture.core.patching import Function
from ddpguard._capture.core.recorder import Recorder
from ddpguard._capture.core.state import guard
from ddpguard._capture.torch_types import ProcessGroup
from ddpguard._model import facts
from ddpguard._model.ranks import format_ranges

_TORCHS_NAME = re.compile(r"[0-9a-f]+")  # a count, or a hash
_MOST_ADOPTED = 256


class Groups:
    def __init__(self) -> None:
        self.states: weakref.WeakKeyDictionary[ProcessGroup, GroupState] = (
            weakref.WeakKeyDictionary()
        )
        self.by_id: dict[int, GroupState] = {}  # the same, and far quicker to look up
        self.references: list[object] = []  # each removes its group from `by_id`
        # None stands for a group that also has processes of another job.
        self.names: weakref.WeakKeyDictionary[ProcessGroup, str | None] = (
            weakref.WeakKeyDictionary()
        )
        self.asked_timeouts: weakref.WeakKeyDictionary[ProcessGroup, float] = (
            weakref.WeakKeyDictionary()
        )
        self.lazy: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()  # made without `device_id`
        self.has_unseen_batches = False
        self._derived: collections.Counter[tuple[int, ...]] = collections.Counter()

    def name_derived(self, group: ProcessGroup) -> None:
        """Name a group that was split or shrunk from another.

        torch's own name is a hash of each rank's number of groups, in which members may differ.
        """
        described = torch_compat.describe_group(group)
        if described is not None and not described.name.isdigit() and group not in self.names:
            members = tuple(described.ranks)
            self._derived[members] += 1
            self.names[group] = f"derived-{self._derived[members]}"

    def name_of(
        self, group: ProcessGroup, described: torch_compat.GroupInfo, rank: int, size: int
    ) -> str | None:
        """Return None if its members are not all ranks of this job, where this is `rank` of `size`.

        RLHF trainers build such a group to send weights to an inference server.
        """
        name, ranks = described.name, described.ranks
        if max(ranks, default=size) >= size or ranks[group.rank() :][:1] != [rank]:
            return None
        return self.names.get(group, name if _TORCHS_NAME.fullmatch(name) else None)

    def read_timeouts(self, group: ProcessGroup, state: GroupState) -> None:
        asked = self.asked_timeouts.get(group)
        state.set_timeouts(
            {kind: torch_compat.group_timeout(group, kind) or asked for kind in ("cpu", "cuda")}
        )


def _note_gpu(index: int, channel: facts.Channel) -> None:
    if channel.backend == "nccl":
        name = channel.communicator or channel.key
        events.device_used.emit(events.DeviceUse(index, "an NCCL call", name))


def state_of(recorder: Recorder | None, group: ProcessGroup | None) -> GroupState | None:
    """Return the group's state, or None if its calls are not recorded."""
    if recorder is None or group is None:
        return None
    known = guard.attempt.part(Groups)
    state = known.by_id.get(id(group))
    if state is not None:
        return state
    described = torch_compat.describe_group(group)
    if described is None or described.backend in torch_compat.PRETEND_BACKENDS:
        return None
    name = known.name_of(group, described, recorder.identity.rank, recorder.identity.world_size)
    if name is None:
        guard.note_unchecked("calls on a group that reaches outside this job are not recorded")
        return None
    if group in known.lazy:  # a device that the script binds afterwards builds no communicator
        described = described._replace(bound_device=None)
    state = GroupState(recorder, name, described, _note_gpu)
    if known.has_unseen_batches and state.is_nccl:
        state.mark_messages_incomplete()
    known.read_timeouts(group, state)
    known.states[group] = known.by_id[id(group)] = state
    known.references.append(weakref.ref(group, functools.partial(known.by_id.pop, id(group))))
    return state


@CALLS
def note_derived(group: object, *_: object, **__: object) -> None:
    if isinstance(group, torch_compat.distributed().ProcessGroup):
        guard.attempt.part(Groups).name_derived(group)


@CALLS
def after_set_timeout(*_: object, **__: object) -> None:
    known = guard.attempt.part(Groups)
    for group, state in list(known.states.items()):
        known.read_timeouts(group, state)


@CALLS
def before_raw_nccl_call(*_: object, **__: object) -> None:
    """Stop judging NCCL's messages, whose communicators and batches are no longer known."""
    known = guard.attempt.part(Groups)
    if not known.has_unseen_batches:
        known.has_unseen_batches = True
        for state in list(known.states.values()):
            if state.is_nccl:
                state.mark_messages_incomplete()


def wrap_eager_connect(original: Function) -> Function:
    def connect(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") != torch_compat.C10D:
            before_raw_nccl_call()
        return original(*args, **kwargs)

    return connect


@CALLS
def before_abort(aborted: object, *_: object, **__: object) -> None:
    """Record that the waits on a group, or on its backend, end without their calls being done."""
    for group, state in list(guard.attempt.part(Groups).states.items()):
        if aborted is group or aborted is torch_compat.cuda_backend(group):
            state.recorder.streams.poll()
            if state.recorder.fail_waits_on(cursor for _, cursor in state.cursors()):
                message, site = "the script aborted the group", callsites.here()
                guard.update(failure=facts.Raised("abort", message, site, time.monotonic(), True))


def note_earlier_calls() -> None:
    """Record how many calls each group had before the guard came, to show if ranks are aligned."""
    known, c10d = guard.attempt.part(Groups), torch_compat.c10d()
    counts: dict[str, int] = {}
    for group in torch_compat.known_groups():
        described = torch_compat.describe_group(group)
        if described and _TORCHS_NAME.fullmatch(described.name):
            known.name_derived(group)
        name = described and known.name_of(group, described, c10d.get_rank(), c10d.get_world_size())
        if described and name and len(counts) < _MOST_ADOPTED:
            counts[facts.group_key(name, format_ranges(described.ranks))] = (
                torch_compat.calls_so_far(group)
            )
    guard.update(adopted=counts)
