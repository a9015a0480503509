"""Follows long waits from rank to rank, to the hosts, GPUs and calls that wait for nothing else.

A step is held if it is seen not to have happened, or comes after one that is. Unlike the proof of
a deadlock, this follows all that may hold a step, so that a rank which only waits is not blamed.
"""

from __future__ import annotations

from typing import Iterable

from ddpguard._diagnose.analysis import order, steps
from ddpguard._diagnose.analysis.steps import Define, Definition, Step
from ddpguard._diagnose.analysis.waits import Collective, Wait, Waits
from ddpguard._model import facts, view
from ddpguard._model.view import Call, Rank

STALE_HEARTBEAT = 2.0
_LASTING = 2.0  # a late host may come and go in shorter waits of its own

# What is at fault if a step that is seen not to have happened waits for no other.
_HOST, _GPU, _BACKEND = "host", "GPU", "backend"


def is_blind(rank: Rank) -> bool:
    """Return whether the rank has stopped reporting, so that its GPU may be further along."""
    return rank.process == view.RUNNING and rank.now - rank.heartbeat > STALE_HEARTBEAT


def is_waiting(wait: Wait) -> bool:
    """Return whether the rank has got to the wait, and is not in its GPU's earlier work."""
    call = wait.call
    if call.gpu is None or call.is_being_issued:
        return True
    if is_blind(wait.rank):
        return bool(wait.collective.absent)
    return order.has_begun(call) and (call.gpu.holds_stream or call.state != view.QUEUED)


def _place(call: Call) -> tuple[str, int]:
    return call.channel.key, call.position


class _Graph(steps.Graph):
    def __init__(self, waits: Waits, seconds: float) -> None:
        super().__init__()
        self._waits, self._ranks, self._seconds = waits, waits.job.by_rank, seconds
        self.pending: dict[Step, str] = {}
        self.frozen: dict[int, Rank] = {}

    def _at(self, define: Define, rank: Rank, call: Call, fault: str = "") -> Step:
        step = self._of_call(define, rank, call)
        step.rank, step.call = rank, call
        if fault:
            self.pending[step] = fault
        return step

    def release(self, rank: Rank, call: Call) -> Step:
        if call.is_being_issued:
            return self._at(self._issued, rank, call, _BACKEND)
        if call.state == view.QUEUED and call.gpu and not call.gpu.holds_stream:
            return self._at(self._wait_reached, rank, call, _BACKEND if is_blind(rank) else _GPU)
        return self._end_of(rank, call)

    def _end_of(self, rank: Rank, call: Call) -> Step:
        is_outdated = call.gpu is not None and call.state == view.QUEUED and is_blind(rank)
        is_seen = call.state == view.FAILED or (order.is_seen_unfinished(call) and not is_outdated)
        return self._at(self._end, rank, call, _BACKEND if is_seen else "")

    def _host(self, rank: Rank) -> Step:
        step = self._step(("host", rank.rank), self._next_call, rank)
        wait = rank.gpu_wait
        step.rank = rank
        self.pending[step] = _GPU if wait and wait.seconds >= self._seconds / 2 else _HOST
        return step

    def _next_call(self, rank: Rank) -> Definition:
        own = [w for w in self._waits.of_all_kinds(rank) if not w.call.flags & view.SIDE_THREAD]
        held = [wait for wait in own if wait.call.state == view.BLOCKED or wait.call.gpu is None]
        # A host that is in no call may be waiting for its GPU, perhaps in a way that is not seen.
        held = held or list(filter(self._may_hold_host, own))
        return [self.release(rank, wait.call) for wait in held], False

    def _may_hold_host(self, wait: Wait) -> bool:
        if is_waiting(wait):
            return wait.seconds >= min(_LASTING, self._seconds / 2)
        return wait.seconds >= self._seconds / 2 and not is_blind(wait.rank)

    def _behind_streams(self, rank: Rank, index: int) -> Definition:
        """Define a point in a stream. Unseen events may put it behind any stream's earlier wait."""
        its = self._waits.orders[rank.rank]
        ahead = [c for c in its.awaited_before(index) if c.gpu is None or c.gpu.holds_stream]
        ahead += [call for call in its.futures() if call.index < index and order.has_begun(call)]
        return [self._end_of(rank, call) for call in ahead], False

    def _wait_reached(self, rank: Rank, call: Call) -> Definition:
        return self._behind_streams(rank, call.awaited_after + 1)

    def _reached(self, rank: Rank, call: Call) -> Definition:
        return self._behind_streams(rank, order.unit(call))

    def _in_stream(self, rank: Rank, call: Call) -> list[Step]:
        if order.has_begun(call):
            return []
        return [self._at(self._reached, rank, call, _BACKEND if is_blind(rank) else _GPU)]

    def _start(self, rank: Rank, call: Call) -> Definition:
        its = self._waits.orders[rank.rank]
        if not its.is_unfinished(call):
            return (), False
        if call.is_being_issued or (call.gpu and call.gpu.is_in_open_batch):
            return [self.release(rank, call) if call.is_being_issued else self._host(rank)], False
        ahead = [self._end_of(rank, each) for each in its.ahead_on_communicator(call)]
        return [*self._in_stream(rank, call), *ahead], False

    def _end(self, rank: Rank, call: Call) -> Definition:
        if call.gpu is None:
            collective = self._waits.collective(rank, call)
            return [self._met(call, order.partners(call), collective)], False
        after = [self._at(self._start, rank, call)]
        for each in self._waits.orders[rank.rank].batch_of(call):
            needs_all = order.is_seen_unfinished(call) or order.is_large(each)
            needs_all |= call.state == view.FAILED
            needed = order.partners(each) if needs_all else order.sure_needs(rank, each)
            after.append(self._met(each, needed, None))
        return after, False

    def _met(self, call: Call, needed: tuple[int, ...], collective: Collective | None) -> Step:
        key = ("met", *_place(call), len(needed), needed[:1], collective)
        return self._step(key, self._all_arrive, call, needed, collective)

    def _all_arrive(
        self, call: Call, needed: tuple[int, ...], collective: Collective | None
    ) -> Definition:
        after, absent = [], set(collective.absent if collective else ())
        is_counted = not self._waits.job.is_incomplete(call.channel)
        for rank in filter(None, map(self._ranks.get, needed)):
            its = self._waits.orders[rank.rank]
            theirs = its.counterpart(call) if is_counted else None
            is_due = rank.positions.get(call.channel.key, 0) < call.position and is_counted
            if rank.process == view.STOPPED:
                self.frozen[rank.rank] = rank
            elif rank.rank in absent or (is_due and not collective):
                after.append(self._host(rank))
            elif theirs is not None and theirs.gpu is not None:
                after.append(self._at(self._start, rank, theirs))
            elif is_counted and call.gpu and its.is_unread(call):  # it is deep in a long queue
                after += self._behind_streams(rank, rank.total_calls + 1)[0]
            elif theirs is not None or call.gpu is not None:
                after += self._dated(rank, theirs)
                if theirs is not None and not call.channel.queued and theirs.state == view.BLOCKED:
                    # gloo first copies a CUDA tensor, behind the work in its stream.
                    after += self._behind_streams(rank, theirs.index)[0]
        return after, False

    def _dated(self, rank: Rank, call: Call | None) -> list[Step]:
        """Return a step that has happened, and tells by when the rank had made a call."""
        return [self._at(self._made, rank, each) for each in ([call] if call else rank.calls[-1:])]

    def _made(self, rank: Rank, call: Call) -> Definition:
        return (), False

    def _issued(self, rank: Rank, call: Call) -> Definition:
        """Define the return of a call in which NCCL sets up, or the GPU's queue is full."""
        assert call.gpu is not None
        is_building = call.gpu.is_in_open_batch
        batch = self._waits.orders[rank.rank].batch_of(call)
        firsts = [each for each in batch if each.position == 1]
        after = [
            self._step(("made", *_place(each), is_building), self._all_make, each, is_building)
            for each in firsts or batch
        ]
        return after if firsts else [*after, *self._in_stream(rank, call)], False

    def _all_make(self, call: Call, is_building: bool) -> Definition:
        channel, after = call.channel, []
        needed = channel.members if is_building else order.partners(call)
        if self._waits.job.is_incomplete(channel):
            return (), False
        for rank in filter(None, map(self._ranks.get, needed)):
            theirs = self._waits.orders[rank.rank].counterpart(call)
            if is_building:
                is_late = not any(facts.is_on(channel.communicator, key) for key in rank.positions)
            else:
                is_late = rank.positions.get(channel.key, 0) < call.position
                is_late |= bool(theirs and theirs.gpu and theirs.gpu.is_in_open_batch)
            if rank.process == view.STOPPED:
                self.frozen[rank.rank] = rank
            elif is_late:
                after.append(self._host(rank))
            else:
                after += self._dated(rank, theirs)
        return after, False


class Holdups:
    """What the waits in `start` come down to. If that is nothing, they form a cycle."""

    def __init__(self, waits: Waits, start: list[Wait]) -> None:
        graph = _Graph(waits, max(wait.seconds for wait in start))
        roots = {wait: graph.release(wait.rank, wait.call) for wait in start}
        graph.define_all()
        held = graph.impossible(graph.pending)
        path = steps.reachable(filter(held.__contains__, roots.values()), held.__contains__)
        causes: dict[str, list[Step]] = {_HOST: [], _GPU: [], _BACKEND: []}
        for step in path:
            if held.isdisjoint(step.after):
                causes[graph.pending[step]].append(step)
        calls = {(s.rank, s.call.index): s.call for s in path if s.rank and s.call}
        self.passed = [waits.of(rank, call) for (rank, _), call in calls.items()]

        places = {_place(step.call) for step in causes[_BACKEND] if step.call}
        # The calls that all partners have made, and whose GPUs are not seen to be elsewhere.
        self.arrived = [wait for wait in self.passed if _place(wait.call) in places]
        before = steps.reachable(causes[_BACKEND], lambda _: True)
        self.last_arrival = max(
            (max(s.call.at, s.rank.progress_at) for s in before if s.rank and s.call), default=0.0
        )

        self.hosts = {**_ranks_of(causes[_HOST]), **graph.frozen}  # late or frozen
        self.gpus = _ranks_of(  # busy or stuck in work of their own
            step
            for step in causes[_GPU]
            if step.call or not any(s.call and _place(s.call) in places for s in step.after)
        )
        blocked = {wait.rank for wait in self.passed if wait.call.state == view.BLOCKED}
        # Hosts that may be late, or else wait for their GPUs in a way that is not seen.
        self.unblocked = _ranks_of(
            s for s in path if graph.pending.get(s) == _HOST and s.rank not in blocked
        )

        awaited = {(s.rank, s.call.index) for s in path if s.call and s in graph.pending}
        awaited.update((wait.rank, wait.call.index) for wait in start)
        self.waiting = [
            wait
            for wait in self.passed
            if (wait.rank, wait.call.index) in awaited
            and is_waiting(wait)
            and wait.rank.rank not in self.gpus
            and wait.rank.process != view.STOPPED
        ]


def _ranks_of(found: Iterable[Step]) -> dict[int, Rank]:
    return {step.rank.rank: step.rank for step in found if step.rank}
