"""Proves that calls can never end, from what each of them waits for.

Each step of the job that has yet to happen depends on others: a call begins after those ahead of
it, it ends once the ranks that it needs have begun it, and a host makes its next call once it is
released. Starting from the steps that wait for nothing, the search works out all that can still
happen. Whatever the records do not show is taken to be possible, so the rest is proof.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple, Tuple

from ddpguard._diagnose.analysis import order
from ddpguard._diagnose.analysis.waits import Collective, Wait, Waits
from ddpguard._model import facts, view
from ddpguard._model.view import Call, Rank

STABLE_AFTER = 0.5  # the ranks are not read at one instant, and a call may be about to return
_QUICKLY_SENT = 1 << 16  # elements


class _Step:
    """Something that happens once all of `after` have, or with `any_will_do`, one of them."""

    __slots__ = ("after", "any_will_do", "call", "rank")

    def __init__(self) -> None:
        self.after: list[_Step] = []
        self.any_will_do = False
        self.rank: Rank | None = None
        self.call: Call | None = None  # the call of `rank` that waits for other ranks here


_Definition = Tuple[Iterable[_Step], bool]


class Deadlock(NamedTuple):
    cycle: list[Wait]  # each waits for the rank of the next
    stuck: list[Wait]


def _is_stable(rank: Rank, call: Call) -> bool:
    """Return whether the wait has lasted, by a heartbeat that checked threads and queues since."""
    is_queued = call.state != view.BLOCKED or call.gpu is not None
    since = max(call.at, rank.awake_since, rank.progress_at if is_queued else 0.0)
    if call.state == view.BLOCKED:
        since = max(since, max(other.at for other in rank.calls))
    return not call.flags & view.BOUNDED and rank.heartbeat - since >= STABLE_AFTER


def _is_large(call: Call) -> bool:
    return (call.signature.elements or 0) > _QUICKLY_SENT


class _Graph:
    def __init__(self, waits: Waits, trust_threads: bool) -> None:
        self._waits, self._job, self._trust_threads = waits, waits.job, trust_threads
        self.steps: dict[tuple[object, ...], _Step] = {}
        self._undefined: list[tuple[_Step, Callable[..., _Definition], tuple[Any, ...]]] = []

    def _step(
        self, key: tuple[object, ...], define: Callable[..., _Definition], *args: Any
    ) -> _Step:
        step = self.steps.get(key)
        if step is None:
            step = self.steps[key] = _Step()
            self._undefined.append((step, define, args))
        return step

    def _of_call(self, define: Callable[..., _Definition], rank: Rank, call: Call) -> _Step:
        return self._step((define.__name__, rank.rank, call.index), define, rank, call)

    def _meeting(self, define: Callable[..., _Definition], rank: Rank, call: Call) -> _Step:
        step = self._of_call(define, rank, call)
        step.rank, step.call = rank, call
        return step

    def release(self, rank: Rank, call: Call) -> _Step:
        """Return the step that ends a wait for the call."""
        if call.is_being_issued:
            return self._meeting(self._connected, rank, call)
        return self._of_call(self._end, rank, call)

    def define_all(self) -> None:
        while self._undefined:  # not by recursion, since a cycle may pass thousands of ranks
            step, define, args = self._undefined.pop()
            after, step.any_will_do = define(*args)
            step.after = list(after)

    def _host(self, number: int) -> _Step:
        return self._step(("host", number), self._released, self._job.by_rank[number])

    def _released(self, rank: Rank) -> _Definition:
        if self._trust_threads and rank.other_threads:
            return (), False
        own = (wait.call for wait in self._waits.by_rank.get(rank.rank, []))
        held = [call for call in own if call.state in (view.BLOCKED, view.FAILED)]
        if held:
            are_stable = all(_is_stable(rank, call) for call in held)
            return [self.release(rank, call) for call in held if are_stable], True
        return self._ends(rank, self._waits.orders[rank.rank].synchronized()), False

    def _ends(self, rank: Rank, calls: Iterable[Call]) -> list[_Step]:
        return [self._of_call(self._end, rank, call) for call in calls]

    def _start(self, rank: Rank, call: Call) -> _Definition:
        its = self._waits.orders[rank.rank]
        ahead = self._ends(rank, [*its.ahead_in_stream(call), *its.ahead_on_communicator(call)])
        return [*ahead, *([self.release(rank, call)] if call.is_being_issued else [])], False

    def _end(self, rank: Rank, call: Call) -> _Definition:
        has_finished = rank.status.exit is not None and not rank.status.exit.status
        if not _is_stable(rank, call) or (has_finished and rank.process == view.GONE):
            return (), False
        if not call.channel.queued or call.state == view.FAILED:
            return [self._meeting(self._joined, rank, call)], False
        batch = self._waits.orders[rank.rank].batch_of(call)
        needs = [self._meeting(self._met, rank, each) for each in batch]
        if any(order.sure_needs(rank, each) != each.channel.members for each in batch):
            needs.append(self._meeting(self._moved, rank, batch[0]))
        return [self._of_call(self._start, rank, call), *needs], False

    def _arrival(self, number: int, call: Call) -> _Step | None:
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

    def _next_call(self, rank: Rank, communicator: str) -> _Definition:
        """Define a call that is yet to be made: in any stream, but last in its communicator."""
        ahead = self._waits.orders[rank.rank].on_communicator(communicator)
        closed = [call for call in ahead if not (call.gpu and call.gpu.is_in_open_batch)]
        return [self._host(rank.rank), *self._ends(rank, closed)], False

    def _joined(self, rank: Rank, call: Call) -> _Definition:
        """Define the end of a call that holds its thread on a backend without queues."""
        collective = self._waits.collective(rank, call)
        # A large transfer that may do without the absent ranks could simply be under way.
        if collective.any_will_do and _is_large(call) and call.channel.target is None:
            return (), False
        return [self._step(("absent", collective), self._absent_come, collective)], False

    def _absent_come(self, collective: Collective) -> _Definition:
        return [self._host(number) for number in collective.absent], collective.any_will_do

    def _met(self, rank: Rank, call: Call) -> _Definition:
        needed = order.sure_needs(rank, call)
        key = ("met", call.channel.key, call.position, len(needed), needed[:1])
        return [self._step(key, self._all_arrive, needed, call)], False

    def _all_arrive(self, needed: tuple[int, ...], call: Call) -> _Definition:
        return filter(None, (self._arrival(number, call) for number in needed)), False

    def _moved(self, rank: Rank, call: Call) -> _Definition:
        """Define the end of a call that might end alone, but is seen not to.

        Then it needs at least one of the ranks that have not begun their side of it.
        """
        batch = self._waits.orders[rank.rank].batch_of(call)
        if not all(self._is_seen_running(rank, each) for each in batch):
            return (), False
        missing = []
        for each in batch:
            if self._job.is_incomplete(each.channel):
                return (), False
            for number in order.partners(each):
                other = self._job.by_rank.get(number)
                step = self._arrival(number, each)
                theirs = self._waits.orders[number].counterpart(each) if other else None
                if step is not None and not (other and theirs and self._is_at_work(other, theirs)):
                    missing.append(step)
                elif other is not rank and not (other and _has_had_time(rank, each, other, theirs)):
                    return (), False
        return missing, True

    def _is_at_work(self, rank: Rank, call: Call) -> bool:
        """Return whether a queued call has begun, as far as can be known."""
        its = self._waits.orders[rank.rank]
        is_behind = its.ahead_in_stream(call) or its.ahead_on_communicator(call)
        return order.has_begun(call) and not is_behind and not call.is_being_issued

    def _is_seen_running(self, rank: Rank, call: Call) -> bool:
        gpu = call.gpu
        is_awaited = call.state in (view.QUEUED, view.BLOCKED) and (not gpu or gpu.holds_stream)
        is_seen = is_awaited or bool(gpu and gpu.is_running)
        return is_seen and rank.process != view.GONE and self._is_at_work(rank, call)

    def _connected(self, rank: Rank, call: Call) -> _Definition:
        """Define the return of a call in which NCCL builds a communicator, or connects to peers.

        That needs the other hosts, not their GPUs. A later call may be slow for other reasons.
        """
        channel, ranks = call.channel, self._job.by_rank
        if self._job.is_incomplete(channel) or not _is_stable(rank, call):
            return (), False
        if call.gpu and call.gpu.is_in_open_batch:
            builds = channel.communicator and not channel.eager
            return ([self._all_come(channel)] if builds else ()), False
        if call.position != 1:
            return (), False
        if channel.target is None and channel.communicator and not channel.eager:
            return [self._all_come(channel)], False
        others = [number for number in order.partners(call) if number != rank.rank]
        if any(n not in ranks or ranks[n].positions.get(channel.key) for n in others):
            return (), False
        return map(self._host, others), True

    def _all_come(self, channel: facts.Channel) -> _Step:
        return self._step(("built", channel.communicator), self._built, channel)

    def _built(self, channel: facts.Channel) -> _Definition:
        members = filter(None, map(self._job.by_rank.get, channel.members))
        late = (
            rank
            for rank in members
            if not rank.status.opaque
            and not rank.status.adopted
            and not any(facts.is_on(channel.communicator, key) for key in rank.positions)
        )
        return [self._host(rank.rank) for rank in late], False


def _has_had_time(rank: Rank, call: Call, other: Rank, theirs: Call | None) -> bool:
    """Return whether `other` began its side so early that `rank` cannot be waiting for it."""
    is_under_way = theirs is not None and theirs.state != view.DONE and call.signature.root is None
    if is_under_way and _is_large(call):
        return False
    latest = max([other.progress_at, *(each.at for each in ([theirs] if theirs else other.calls))])
    return rank.heartbeat - latest >= STABLE_AFTER


def _impossible(steps: Iterable[_Step]) -> set[_Step]:
    missing = {
        step: min(1, len(step.after)) if step.any_will_do else len(step.after) for step in steps
    }
    followers: dict[_Step, list[_Step]] = {}
    for step in missing:
        for earlier in step.after:
            followers.setdefault(earlier, []).append(step)
    possible = [step for step, count in missing.items() if not count]
    for step in possible:
        for follower in followers.get(step, ()):
            missing[follower] -= 1
            if not missing[follower]:
                possible.append(follower)
    return set(missing).difference(possible)


def find(waits: Waits, trust_threads: bool = True) -> Deadlock | None:
    """Return a deadlock. Without `trust_threads`, also one that another thread could break."""
    graph = _Graph(waits, trust_threads)
    stable = [wait for wait in waits.all if _is_stable(wait.rank, wait.call)]
    releases = {wait: graph.release(wait.rank, wait.call) for wait in stable}
    graph.define_all()
    impossible = _impossible(graph.steps.values())
    stuck = [wait for wait, step in releases.items() if step in impossible]
    if not stuck:
        return None
    path: dict[_Step, int] = {}
    step = releases[min(stuck, key=lambda wait: wait.rank.rank)]
    while step not in path:
        path[step] = len(path)
        step = next(earlier for earlier in step.after if earlier in impossible)
    loop = list(path)[path[step] :]
    return Deadlock([waits.of(s.rank, s.call) for s in loop if s.rank and s.call], stuck)
