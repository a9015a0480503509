"""Tells weight noise, which is drawn afresh for each pass, from a difference that lasts.

Replicas apply the same gradients, so a real difference between them is still there at the next
sample, and points the same way. Fresh noise points in a new direction each time.
"""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from ddpguard._diagnose.rules.silent.replicas import SampleRow
from ddpguard._model.training import unpack_parts

_PAIRS = 6  # of successive samples
_ALIKE = 0.5  # a cosine
_BY_CHANCE = 1e-4


class _Pair(NamedTuple):
    cosine: float
    dimensions: int  # in which the ranks differ


def may_explain(apart: list[SampleRow], is_over: bool, ends_apart: bool) -> bool:
    """Return whether the differences in `apart` are noise, or may yet turn out to be."""
    if len(apart) < 2 or not any(sample.sums for row in apart for sample in row.values()):
        return False
    pairs = _pairs(apart)
    if not pairs:
        return not is_over
    # A difference that fades over many steps shows only in the first samples, which are close.
    spans = [pairs[-_PAIRS:], pairs[:_PAIRS]] if ends_apart else [pairs[-_PAIRS:]]
    return not any(_lasts(span, is_over) for span in spans)


def _lasts(pairs: list[_Pair], is_over: bool) -> bool:
    cosine = min(1.0, statistics.fmean(pair.cosine for pair in pairs))
    chance = (1 - cosine * cosine) ** ((sum(pair.dimensions for pair in pairs) - 1) / 2)
    return cosine >= _ALIKE and (is_over or chance < _BY_CHANCE)


def _pairs(apart: list[SampleRow]) -> list[_Pair]:
    """Compare successive differences between the two ranks that are furthest apart in the end."""
    ordered = sorted(apart[-1], key=lambda number: apart[-1][number].total)
    seen: list[tuple[str, list[float]]] = []
    for one, other in ((row[ordered[0]], row[ordered[-1]]) for row in apart):
        ours, theirs = unpack_parts(one.sums, "d"), unpack_parts(other.sums, "d")
        difference = [a - b for a, b in zip(ours, theirs)]
        # Passes that accumulate into one update have the same weights, and so the same noise.
        is_new = not seen or seen[-1][0] != one.sums + other.sums
        is_one_time = (one.at_rest is None) == (other.at_rest is None)
        if is_new and is_one_time and 0 < (length := math.hypot(*difference)) < math.inf:
            seen.append((one.sums + other.sums, [part / length for part in difference]))
    return [
        _Pair(sum(a * b for a, b in zip(then, now)), sum(abs(part) > 0.01 for part in now))
        for (_, then), (_, now) in zip(seen, seen[1:])
    ]
