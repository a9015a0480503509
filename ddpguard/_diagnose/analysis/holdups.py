"""Follows long waits from rank to rank, to the hosts and GPUs that wait for no other rank."""

from __future__ import annotations

from ddpguard._diagnose.analysis import order
from ddpguard._diagnose.analysis.waits import Collective, Wait, Waits
from ddpguard._model import view
from ddpguard._model.view import Call, Rank

STALE_HEARTBEAT = 2.0


def is_blind(rank: Rank) -> bool:
    """Return whether the rank has stopped reporting, so that its GPU may be further along."""
    return rank.process == view.RUNNING and rank.now - rank.heartbeat > STALE_HEARTBEAT


def is_waiting(wait: Wait) -> bool:
    """Return whether only other ranks keep it, and not its own GPU's earlier work."""
    call = wait.call
    if call.gpu is None or call.is_being_issued:
        return True
    if is_blind(wait.rank):
        return bool(wait.collective.absent)
    return order.has_begun(call) and (call.gpu.holds_stream or call.state != view.QUEUED)


class Holdups:
    def __init__(self, waits: Waits, start: list[Wait]) -> None:
        self._waits, self._seconds = waits, max(wait.seconds for wait in start)
        self.hosts: dict[int, Rank] = {}  # late or frozen
        self.gpus: dict[int, Rank] = {}  # busy or stuck in work of their own
        self.passed = list(start)
        self.missing: dict[Collective, list[int]] = {}  # the ranks that have not begun each call
        self._seen = {(wait.rank.rank, wait.call.index) for wait in start}
        for wait in self.passed:  # it grows
            if wait.collective not in self.missing:
                self.missing[wait.collective] = self._visit(wait)

    def _visit(self, wait: Wait) -> list[int]:
        ranks, absent = self._waits.job.by_rank, set(wait.collective.absent)
        missing = list(wait.collective.absent)
        for rank in filter(None, map(ranks.get, order.partners(wait.call))):
            theirs = self._waits.orders[rank.rank].counterpart(wait.call)
            if rank.process == view.STOPPED:
                self.hosts[rank.rank] = rank
            elif theirs is not None and theirs.gpu is not None:
                if self._visit_gpu(rank, theirs) and rank.rank not in absent:
                    missing.append(rank.rank)
            elif rank.rank in absent:
                self._visit_host(rank)
        return missing

    def _own(self, rank: Rank) -> list[Wait]:
        own = self._waits.by_rank.get(rank.rank, [])
        return [w for w in own if not w.call.flags & view.SIDE_THREAD and is_waiting(w)]

    def _follow(self, waits: list[Wait]) -> bool:
        for wait in waits:
            if (wait.rank.rank, wait.call.index) not in self._seen:
                self._seen.add((wait.rank.rank, wait.call.index))
                self.passed.append(wait)
        return bool(waits)

    def _visit_host(self, rank: Rank) -> None:
        """Find out why a rank has not made a call."""
        if not self._follow(self._own(rank)):
            held = rank.gpu_wait is not None and rank.gpu_wait.seconds >= self._seconds / 2
            (self.gpus if held else self.hosts)[rank.rank] = rank

    def _visit_gpu(self, rank: Rank, call: Call) -> bool:
        """Find out why a call that its host has made has not begun. Return False if it has."""
        if call.is_being_issued or call.state not in order.UNFINISHED:
            return False
        ahead = self._waits.orders[rank.rank].ahead_on_communicator(call)
        unmatched = [self._waits.of(rank, c) for c in ahead if self._waits.is_unmatched(rank, c)]
        if order.has_begun(call):
            return self._follow(unmatched)
        # Events that the guard has not seen may put any stream behind one that waits.
        if not self._follow(unmatched + [wait for wait in self._own(rank) if wait.call.gpu]):
            if is_blind(rank):
                return False
            self.gpus[rank.rank] = rank
        return True
