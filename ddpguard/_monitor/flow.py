"""Tells from a glance that a job on one host is in its routine, so the rules need not run.

The monitor shares its cores with the ranks, and while it runs on one of them they all wait.
"""

from __future__ import annotations

from ddpguard._monitor import digest
from ddpguard._monitor.member import shows_life
from ddpguard._record import view
from ddpguard._record.tempo import Tempo

GLANCE_DEPTH = 4
_SETTLES_IN, _LOOK_AT_LEAST_EVERY = 2.0, 16.0


def _facts(rank: view.Rank) -> tuple[object, ...]:
    """All that the rules read besides calls, and that is not only about a wait."""
    return rank.identity, rank.status, rank.training.serial, len(rank.groups), len(rank.models)


def _agree(ranks: list[view.Rank], judged: list[int]) -> bool:
    """On each channel with a call beyond those `judged`. What cannot be compared does not."""
    table: dict[tuple[str, int], list[view.Call]] = {}
    fresh = set()
    for rank, total in zip(ranks, judged):
        for call in rank.calls:
            table.setdefault((call.channel.key, call.position), []).append(call)
            if call.index > total:
                fresh.add((call.channel.key, call.position))
    for first, *others in (table[place] for place in fresh):
        expected = first.digest, first.signature, first.site
        if any((call.digest, call.signature, call.site) != expected for call in others):
            return False
    compared = {key for (key, _), calls in table.items() if len(calls) > 1}
    return len(ranks) == 1 or all(key in compared for key, _ in fresh)


class Flow:
    def __init__(self, tempo: Tempo) -> None:
        self._tempo = tempo
        self._well_since: float | None = None
        self._looked_at = 0.0
        self._facts: list[tuple[object, ...]] = []
        self._totals: list[int] = []

    def _is_well(self, rank: view.Rank) -> bool:
        return not digest.is_amiss(rank, self._tempo.usual_pause) and shows_life(rank)

    def note_look(self, ranks: list[view.Rank], is_troubled: bool, now: float) -> None:
        """The rules have run on these."""
        if is_troubled or not ranks or not all(map(self._is_well, ranks)):
            self._well_since = None
        elif self._well_since is None:
            self._well_since = now
        self._looked_at = now
        self._facts = list(map(_facts, ranks))
        self._totals = [rank.total_calls for rank in ranks]

    @property
    def is_settled(self) -> bool:
        return self._well_since is not None and self._looked_at - self._well_since >= _SETTLES_IN

    def allows_a_glance(self, now: float) -> bool:
        return self.is_settled and now - self._looked_at < _LOOK_AT_LEAST_EVERY

    def is_routine(self, ranks: list[view.Rank]) -> bool:
        return (
            list(map(_facts, ranks)) == self._facts
            and all(map(self._is_well, ranks))
            and _agree(ranks, self._totals)
        )
