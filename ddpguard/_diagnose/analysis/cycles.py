"""Proves that calls can never end, from what each of them waits for.

Each step of the job that has yet to happen depends on others: a call begins after those ahead of
it, it ends once the ranks that it needs have begun it, and a host makes its next call once it is
released. Starting from the steps that wait for nothing, the search works out all that can still
happen. Whatever the records do not show is taken to be possible, so the rest is proof.
"""

from __future__ import annotations

from typing import Iterable, NamedTuple

from ddpguard._diagnose.analysis import order, steps
from ddpguard._diagnose.analysis.steps import Define, Definition, Step
from ddpguard._diagnose.analysis.waits import Collective, Wait, Waits
from ddpguard._model import facts, view
from ddpguard._model.view import Call, Rank

STABLE_AFTER = 0.5  # the ranks are not read at one instant, and a call may be about to return


class _Partners(NamedTuple):
    """How far the ranks of one call have got with it."""

    any_comes: Step | None  # one of those that have not begun it does
    under_way: list[int]
    last_began_at: float


class Deadlock(NamedTuple):
    cycle: list[Wait]  # each waits for the rank of the next
    stuck: list[Wait]


def _is_stable(rank: Rank, call: Call) -> bool:
    """Return whether the wait has lasted, by a heartbeat that checked threads and queues since."""
    is_queued = call.state != view.BLOCKED or call.gpu is not None
    since = max(call.at, rank.awake_since, rank.progress_at if is_queued else 0.0)
    if call.state == view.BLOCKED:
        since = max(since, max(other.at for other in rank.calls))
    # A rank that hangs as it exits has no heartbeat, but what its queued calls need still holds.
    is_exiting = rank.status.exit is not None and call.gpu is not None and call.state == view.QUEUED
    seen_at = rank.now if is_exiting and rank.process == view.RUNNING else rank.heartbeat
    return not call.flags & view.BOUNDED and seen_at - since >= STABLE_AFTER


class _Graph(steps.Graph):
    def __init__(self, waits: Waits, trust_threads: bool) -> None:
        super().__init__()
        self._waits, self._job, self._trust_threads = waits, waits.job, trust_threads
        self._partners: dict[tuple[str, int], _Partners] = {}

    def _meeting(self, define: Define, rank: Rank, call: Call) -> Step:
        """Return a step in which the call waits for other ranks."""
        step = self._of_call(define, rank, call)
        step.rank, step.call = rank, call
        return step

    def release(self, rank: Rank, call: Call) -> Step:
        """Return the step that ends a wait for the call."""
        if call.is_being_issued:
            first = self._waits.orders[rank.rank].batch_of(call)[0]
            return self._of_call(self._issued, rank, first)
        return self._of_call(self._end, rank, call)

    def _host(self, number: int) -> Step:
        return self._step(("host", number), self._released, self._job.by_rank[number])

    def _released(self, rank: Rank) -> Definition:
        if self._trust_threads and rank.other_threads:
            return (), False
        own = (wait.call for wait in self._waits.by_rank.get(rank.rank, []))
        held = [call for call in own if call.state in (view.BLOCKED, view.FAILED)]
        if held:
            are_stable = all(_is_stable(rank, call) for call in held)
            return [self.release(rank, call) for call in held if are_stable], True
        return self._ends(rank, self._waits.orders[rank.rank].synchronized()), False

    def _ends(self, rank: Rank, calls: Iterable[Call]) -> list[Step]:
        return [self._of_call(self._end, rank, call) for call in calls]

    def _start(self, rank: Rank, call: Call) -> Definition:
        its = self._waits.orders[rank.rank]
        ahead = self._ends(rank, [*its.ahead_in_stream(call), *its.ahead_on_communicator(call)])
        return [*ahead, *([self.release(rank, call)] if call.is_being_issued else [])], False

    def _end(self, rank: Rank, call: Call) -> Definition:
        has_finished = rank.status.exit is not None and not rank.status.exit.status
        if not _is_stable(rank, call) or (has_finished and rank.process == view.GONE):
            return (), False
        if not call.channel.queued or call.state == view.FAILED:
            return [self._meeting(self._joined, rank, call)], False
        batch = self._waits.orders[rank.rank].batch_of(call)
        needs = [self._meeting(self._met, rank, each) for each in batch]
        if any(len(order.sure_needs(rank, each)) < len(each.channel.members) for each in batch):
            needs.append(self._meeting(self._moved, rank, batch[0]))
        return [self._of_call(self._start, rank, call), *needs], False

    def _arrival(self, number: int, call: Call) -> Step | None:
        """Return the step in which a rank begins its side of the call, or None if it may have."""
        rank = self._job.by_rank.get(number)
        if rank is None or self._job.is_incomplete(call.channel):
            return None
        its = self._waits.orders[number]
        if rank.positions.get(call.channel.key, 0) < call.position:
            name = call.channel.communicator
            return self._step(("next call", number, name), self._next_call, rank, name)
        theirs = its.counterpart(call)
        if theirs is None or not its.is_unfinished(theirs):
            return None
        return self._of_call(self._start, rank, theirs)

    def _next_call(self, rank: Rank, communicator: str) -> Definition:
        """Define a call that is yet to be made: in any stream, but last in its communicator."""
        ahead = self._waits.orders[rank.rank].on_communicator(communicator)
        closed = [call for call in ahead if not (call.gpu and call.gpu.is_in_open_batch)]
        return [self._host(rank.rank), *self._ends(rank, closed)], False

    def _joined(self, rank: Rank, call: Call) -> Definition:
        """Define the end of a call that holds its thread on a backend without queues."""
        collective = self._waits.collective(rank, call)
        # A large transfer that may do without the absent ranks could simply be under way.
        if collective.any_will_do and order.is_large(call) and call.channel.target is None:
            return (), False
        return [self._step(("absent", collective), self._absent_come, collective)], False

    def _absent_come(self, collective: Collective) -> Definition:
        return [self._host(number) for number in collective.absent], collective.any_will_do

    def _met(self, rank: Rank, call: Call) -> Definition:
        needed = order.sure_needs(rank, call)
        key = ("met", call.channel.key, call.position, len(needed), needed[:1])
        return [self._step(key, self._all_arrive, needed, call)], False

    def _all_arrive(self, needed: tuple[int, ...], call: Call) -> Definition:
        return filter(None, (self._arrival(number, call) for number in needed)), False

    def _moved(self, rank: Rank, call: Call) -> Definition:
        """Define the end of a call that might end alone, but is seen not to.

        Then it needs at least one of the ranks that have not begun their side of it.
        """
        batch = self._waits.orders[rank.rank].batch_of(call)
        if not all(self._is_seen_running(rank, each) for each in batch):
            return (), False
        missing = []
        for each in batch:
            partners = self._partners_of(each)
            is_moving = order.is_large(each) and each.signature.root is None
            if is_moving and any(number != rank.rank for number in partners.under_way):
                return (), False
            if rank.heartbeat - partners.last_began_at < STABLE_AFTER:
                return (), False
            missing.append(partners.any_comes)
        return filter(None, missing), True

    def _partners_of(self, call: Call) -> _Partners:
        place = call.channel.key, call.position
        if place in self._partners:
            return self._partners[place]
        missing, under_way, latest = [], [], 0.0
        for number in order.partners(call):
            other = self._job.by_rank.get(number)
            its = self._waits.orders.get(number)
            if not other or not its or its.is_unread(call) or self._job.is_incomplete(call.channel):
                latest = float("inf")
                break
            step, theirs = self._arrival(number, call), its.counterpart(call)
            if step is not None and not (theirs and self._is_at_work(other, theirs)):
                missing.append(step)
                continue
            made = [theirs] if theirs else other.calls
            latest = max([latest, other.progress_at, *(each.at for each in made)])
            under_way += [number] if theirs and theirs.state != view.DONE else []
        any_comes = self._step(("any", *place), lambda: (missing, True)) if missing else None
        return self._partners.setdefault(place, _Partners(any_comes, under_way, latest))

    def _is_at_work(self, rank: Rank, call: Call) -> bool:
        """Return whether a queued call has begun, as far as can be known."""
        its = self._waits.orders[rank.rank]
        is_behind = its.ahead_in_stream(call) or its.ahead_on_communicator(call)
        return order.has_begun(call) and not is_behind and not call.is_being_issued

    def _is_seen_running(self, rank: Rank, call: Call) -> bool:
        is_seen = order.is_seen_unfinished(call) and rank.process != view.GONE
        is_seen = is_seen and rank.heartbeat - max(call.at, rank.progress_at) >= STABLE_AFTER
        return is_seen and self._is_at_work(rank, call)

    def _issued(self, rank: Rank, call: Call) -> Definition:
        batch = self._waits.orders[rank.rank].batch_of(call)
        held = [each for each in batch if each.is_being_issued]
        return [self._meeting(self._connected, rank, each) for each in held], False

    def _connected(self, rank: Rank, call: Call) -> Definition:
        """Define the return of a call in which NCCL builds a communicator, or connects to peers.

        That needs the other hosts, not their GPUs. A later call may be slow for other reasons.
        """
        channel = call.channel
        if self._job.is_incomplete(channel) or not _is_stable(rank, call):
            return (), False
        if call.gpu and call.gpu.is_in_open_batch:
            builds = channel.communicator and not channel.eager
            return ([self._all_come(channel)] if builds else ()), False
        if call.position != 1:
            return (), False
        if channel.target is None and channel.communicator and not channel.eager:
            return [self._all_come(channel)], False
        return [self._step(("connected", channel.key), self._any_connects, call)], False

    def _any_connects(self, call: Call) -> Definition:
        """Define the coming of a second rank to a channel's first call."""
        ranks = [self._job.by_rank.get(number) for number in order.partners(call)]
        late = [rank for rank in ranks if rank and not rank.positions.get(call.channel.key)]
        return (self._host(rank.rank) for rank in late if len(late) == len(ranks) - 1), True

    def _all_come(self, channel: facts.Channel) -> Step:
        return self._step(("built", channel.communicator), self._built, channel)

    def _built(self, channel: facts.Channel) -> Definition:
        members = filter(None, map(self._job.by_rank.get, channel.members))
        late = (
            rank
            for rank in members
            if not rank.status.opaque
            and not rank.status.adopted
            and not any(facts.is_on(channel.communicator, key) for key in rank.positions)
        )
        return [self._host(rank.rank) for rank in late], False


def find(waits: Waits, trust_threads: bool = True) -> Deadlock | None:
    """Return a deadlock. Without `trust_threads`, also one that another thread could break."""
    graph = _Graph(waits, trust_threads)
    stable = [wait for wait in waits.all if _is_stable(wait.rank, wait.call)]
    releases = {wait: graph.release(wait.rank, wait.call) for wait in stable}
    graph.define_all()
    impossible = graph.impossible()
    stuck = [wait for wait, step in releases.items() if step in impossible]
    if not stuck:
        return None
    path: dict[Step, int] = {}
    step = releases[min(stuck, key=lambda wait: wait.rank.rank)]
    while step not in path:
        path[step] = len(path)
        step = next(earlier for earlier in step.after if earlier in impossible)
    loop = list(path)[path[step] :]
    return Deadlock([waits.of(s.rank, s.call) for s in loop if s.rank and s.call], stuck)
