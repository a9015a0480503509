"""Works out which ranks wait, and for whom."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ddpguard._diagnose.analysis.order import Order, sure_needs
from ddpguard._model import facts, view
from ddpguard._model.view import Call, Job, Rank


@dataclass(frozen=True, eq=False)
class Collective:
    """One position of one channel. All who wait there share the object."""

    absent: tuple[int, ...]  # they have not got to the call
    unknown: tuple[int, ...]  # nothing can be said of them
    any_will_do: bool = False  # it may complete with only one of the absent ranks


@dataclass(eq=False)
class Wait:
    rank: Rank
    call: Call
    collective: Collective

    @property
    def seconds(self) -> float:
        return self.rank.since(began(self.rank, self.call))


def began(rank: Rank, call: Call) -> float:
    """Return when the wait for a call began, or when the queue that it is in last moved."""
    moment = call.at
    if call.state == view.QUEUED or call.gpu is not None:
        moment = max(moment, rank.progress_at)
    if call.state in (view.OPEN, view.EXPECTED) and rank.gpu_wait is not None:
        moment = max(moment, rank.stacks.at - rank.gpu_wait.seconds)
    if call.flags & view.SIDE_THREAD:  # a listener may idle while the script works
        moment = max(moment, rank.calls[-1].at)
    return moment


def waited_calls(rank: Rank) -> list[Call]:
    """Return the calls that hold a thread, and those at the head of each stream."""
    queued = [call for call in rank.calls if call.state == view.QUEUED]
    first_awaited: dict[int, int] = {}
    for call in queued:
        if call.awaited_after < first_awaited.get(call.stream, 1 << 62):
            first_awaited[call.stream] = call.awaited_after
    heads = [call for call in queued if call.index <= first_awaited[call.stream]]
    unawaited = [call for call in rank.calls if call.state in (view.OPEN, view.EXPECTED)]
    if unawaited:
        its = Order(rank)
        held_by = [*its.synchronized(), *its.futures()] if rank.gpu_wait else []
        synchronized = {call.index for call in held_by}
        unawaited = [call for call in unawaited if call.index in synchronized]
    return heads + unawaited + [call for call in rank.calls if call.state == view.BLOCKED]


def has_waited(rank: Rank, seconds: float) -> bool:
    return any(rank.since(began(rank, call)) > seconds for call in waited_calls(rank))


def _reached(rank: Rank, waited: list[Call]) -> dict[str, int]:
    """Return the rank's positions, without calls that are held up behind one in their stream."""
    heads = {call.stream: call.awaited_after for call in waited if call.state == view.QUEUED}
    # A rank that is leaving no longer reports what completes.
    if not heads or rank.status.exit or rank.status.leaving or rank.process == view.GONE:
        return rank.positions
    reached = dict(rank.positions)
    for call in rank.calls:
        if call.state == view.DONE or (call.gpu and call.gpu.has_begun):
            continue
        key = call.channel.key
        is_behind = call.index > heads.get(call.issued_in or 0, call.index)
        if is_behind and call.position <= reached.get(key, 0):
            reached[key] = call.position - 1
    return reached


class Waits:
    def __init__(self, job: Job, with_failed: bool = False) -> None:
        """Find the job's waits; `with_failed`, as they were before a timeout ended some."""
        self.job = job
        self.orders = {number: Order(rank) for number, rank in job.by_rank.items()}
        self._waited = {number: waited_calls(rank) for number, rank in job.by_rank.items()}
        for number, rank in job.by_rank.items() if with_failed else ():
            self._waited[number] += [call for call in rank.calls if call.state == view.FAILED][:1]
        self._reached = {n: _reached(rank, self._waited[n]) for n, rank in job.by_rank.items()}
        self._collectives: dict[tuple[object, ...], Collective] = {}
        self._of_rank: dict[int, list[Wait]] = {}

    def of(self, rank: Rank, call: Call) -> Wait:
        return Wait(rank, call, self.collective(rank, call))

    def is_unmatched(self, rank: Rank, call: Call) -> bool:
        """Return whether a call that nothing has awaited is known not to have ended."""
        absent = self.collective(rank, call).absent
        is_running = call.gpu is not None and call.gpu.is_running
        needed = sure_needs(rank, call)
        # A call that needs more than one rank needs all.
        return bool(absent) and (is_running or len(needed) > 1 or any(n in absent for n in needed))

    def of_all_kinds(self, rank: Rank) -> list[Wait]:
        """Return the rank's waits, also for calls that nothing has awaited and may have ended."""
        number = rank.rank
        if number not in self._of_rank:
            self._of_rank[number] = [self.of(rank, call) for call in self._waited[number]]
        return self._of_rank[number]

    @functools.cached_property
    def by_rank(self) -> dict[int, list[Wait]]:
        found = {}
        for number, rank in self.job.by_rank.items():
            waits = [
                wait
                for wait in self.of_all_kinds(rank)
                if wait.call.state not in (view.OPEN, view.EXPECTED)
                or self.is_unmatched(rank, wait.call)
            ]
            if waits:
                found[number] = waits
        return found

    @functools.cached_property
    def all(self) -> list[Wait]:
        return [wait for waits in self.by_rank.values() for wait in waits]

    @functools.cached_property
    def failed(self) -> list[Wait]:
        """Return the wait of each rank's first failed call."""
        found = []
        for rank in self.job.by_rank.values():
            call = next((call for call in rank.calls if call.state == view.FAILED), None)
            if call is not None:
                found.append(self.of(rank, call))
        return found

    def collective(self, rank: Rank, call: Call) -> Collective:
        channel = call.channel
        if channel.target is not None:
            place = (rank.rank, channel.key, call.position)
            if place not in self._collectives:
                self._collectives[place] = self._p2p(rank, call)
            return self._collectives[place]
        root = call.signature.root
        roots = () if root is None else channel.members[root : root + 1]
        is_root = roots == (rank.rank,)
        key = (channel.key, call.position, root, is_root)
        if key not in self._collectives:
            absent, unknown = self._split(channel, channel.members, call.position)
            # Data travels along a tree, so only the root is sure to be needed, and to need all.
            needs_all = root is None or is_root
            if not needs_all and roots and roots[0] in absent:
                absent, needs_all = roots, True
            self._collectives[key] = Collective(absent, unknown, not needs_all)
        return self._collectives[key]

    def _split(
        self, channel: facts.Channel, needed: tuple[int, ...], position: int
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if self.job.is_incomplete(channel):
            return (), needed
        reached = self._reached
        absent = (n for n in needed if n in reached and reached[n].get(channel.key, 0) < position)
        return tuple(absent), tuple(n for n in needed if n not in reached)

    def _p2p(self, rank: Rank, call: Call) -> Collective:
        channel = call.channel
        assert channel.target is not None

        def count(number: int, source: int | None) -> int:
            return self._reached.get(number, {}).get(channel.key_from(source), 0)

        if channel.source is None:
            senders = tuple(n for n in channel.members if n != rank.rank)
            _, unknown = self._split(channel, senders, 0)
            sent = sum(count(sender, sender) for sender in senders)
            taken = call.position + sum(count(rank.rank, sender) for sender in senders)
            return Collective(senders if sent < taken and not unknown else (), unknown, True)
        peer = channel.target if channel.source == rank.rank else channel.source
        # A receive from any rank may have taken this message.
        slack = count(peer, None) if peer == channel.target else 0
        return Collective(*self._split(channel, (peer,), call.position - slack))
