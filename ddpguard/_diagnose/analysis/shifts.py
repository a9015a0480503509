"""Traces a disagreement back to an extra call that the backend paired with a like one."""

from __future__ import annotations

from ddpguard._diagnose.analysis.disagreements import Disagreement, Side
from ddpguard._model.majority import grouped
from ddpguard._model.view import Call, Job, Rank

_LONGEST_SHIFT = 4


def _origin(call: Call) -> tuple[object, ...]:
    return call.site, call.signature.must_match


def _by_position(rank: Rank, key: str) -> dict[int, Call]:
    return {call.position: call for call in rank.calls if call.channel.key == key}


def where_they_parted(job: Job, behind: Rank, call: Call, ahead: Rank) -> Disagreement | None:
    """Find the extra call, if `behind` is only now making one that `ahead` made just before."""
    key = call.channel.key
    ours, theirs = (
        {position: _origin(made) for position, made in _by_position(rank, key).items()}
        for rank in (behind, ahead)
    )
    for shift in range(1, _LONGEST_SHIFT + 1):
        position = call.position
        while position in ours and ours[position] == theirs.get(position - shift):
            position -= 1
        first = position - shift + 1
        extra = [ours.get(n) for n in range(first, position + 1)]
        was_aligned = first == 1 or (first - 1 in ours and ours[first - 1] == theirs.get(first - 1))
        # More rounds of one loop are no extra call.
        is_extra = (
            None not in extra and _origin(call) not in extra and extra[0] != theirs.get(first)
        )
        if position < call.position and was_aligned and is_extra and first in theirs:
            return _at(job, key, first)
    return None


def _at(job: Job, key: str, position: int) -> Disagreement:
    calls = ((rank, _by_position(rank, key).get(position)) for rank in job.by_rank.values())
    entries = [(rank, call) for rank, call in calls if call is not None]
    sides = map(Side, grouped(entries, lambda entry: _origin(entry[1])).values())
    return Disagreement(sorted(sides, key=lambda side: (len(side.entries), side.ranks)))
