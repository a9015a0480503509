"""Works out which ranks wait, and for whom."""

from __future__ import annotations

import functools
from dataclasses import dataclass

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
        began = self.call.at
        if self.call.state == view.QUEUED:
            began = max(began, self.rank.progress_at)
        if self.call.flags & view.SIDE_THREAD:  # a listener may idle while the script works
            began = max(began, self.rank.calls[-1].at)
        return self.rank.since(began)


def waited_calls(rank: Rank) -> list[Call]:
    """Return the blocked calls, and the queued calls at the head of each thread or CUDA stream."""
    queued = [call for call in rank.calls if call.state == view.QUEUED]
    first_awaited: dict[int, int] = {}
    for call in queued:
        first_awaited[call.stream] = min(
            call.awaited_after, first_awaited.get(call.stream, 1 << 62)
        )
    heads = [call for call in queued if call.index <= first_awaited[call.stream]]
    return heads + [call for call in rank.calls if call.state == view.BLOCKED]


def _reached(rank: Rank, waited: list[Call]) -> dict[str, int]:
    """Return the rank's positions, without calls that are held up behind one in their stream."""
    heads = {call.stream: call.awaited_after for call in waited if call.state == view.QUEUED}
    # A rank that is leaving no longer reports what completes.
    if not heads or rank.status.exit or rank.status.leaving or rank.process == view.GONE:
        return rank.positions
    reached = dict(rank.positions)
    for call in rank.calls:
        is_behind = call.index > heads.get(call.stream, call.index)
        if is_behind and call.state != view.DONE and not call.flags & view.OTHER_STREAM:
            key = call.channel.key
            reached[key] = min(reached.get(key, 0), call.position - 1)
    return reached


class Waits:
    def __init__(self, job: Job, with_failed: bool = False) -> None:
        """Find the job's waits; `with_failed`, as they were before a timeout ended some."""
        self.job = job
        self._waited = {number: waited_calls(rank) for number, rank in job.by_rank.items()}
        for number, rank in job.by_rank.items() if with_failed else ():
            self._waited[number] += [call for call in rank.calls if call.state == view.FAILED][:1]
        self._reached = {n: _reached(rank, self._waited[n]) for n, rank in job.by_rank.items()}
        self._collectives: dict[tuple[object, ...], Collective] = {}

    @functools.cached_property
    def by_rank(self) -> dict[int, list[Wait]]:
        ranks = self.job.by_rank
        return {
            number: [
                Wait(ranks[number], call, self.collective(ranks[number], call)) for call in calls
            ]
            for number, calls in self._waited.items()
            if calls
        }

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
                found.append(Wait(rank, call, self.collective(rank, call)))
        return found

    def collective(self, rank: Rank, call: Call) -> Collective:
        channel = call.channel
        if channel.target is not None:
            return self._p2p(rank, call)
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


def partners(wait: Wait) -> tuple[int, ...]:
    channel = wait.call.channel
    if channel.source is None or channel.target is None:
        return channel.members
    return channel.source, channel.target
