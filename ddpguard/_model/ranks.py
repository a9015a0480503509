"""Writes sets of ranks as short text, and reads them back."""

from __future__ import annotations

import functools
from typing import Iterable, Iterator, Sequence

_MOST_RANKS = 1 << 22
_MOST_RUNS_SHOWN = 8


def _runs(ranks: Sequence[int]) -> Iterator[str]:
    start = 0
    while start < len(ranks):
        end = start + 1
        stride = ranks[end] - ranks[start] if end < len(ranks) else 0
        while stride > 0 and end < len(ranks) and ranks[end] - ranks[end - 1] == stride:
            end += 1
        if stride == 1:
            yield f"{ranks[start]}-{ranks[end - 1]}"
        elif end - start > 4:
            yield f"{ranks[start]}-{ranks[end - 1]}:{stride}"
        else:
            end = start + 1
            yield str(ranks[start])
        start = end


def format_ranges(ranks: Sequence[int]) -> str:
    """Write ranks as ranges, in their order: `[0, 1, 2, 8, 16, 24, 32, 40]` gives `0-2,8-40:8`."""
    return ",".join(_runs(ranks))


@functools.lru_cache(maxsize=8192)
def parse_ranges(text: str) -> tuple[int, ...]:
    ranks: list[int] = []
    for run in filter(None, text.split(",")):
        span, _, stride = run.partition(":")
        first, _, last = span.partition("-")
        members = range(int(first), int(last or first) + 1, int(stride or 1))
        if len(ranks) + len(members) > _MOST_RANKS:
            raise ValueError("too many ranks")
        ranks += members
    return tuple(ranks)


def name_ranks(ranks: Iterable[int]) -> str:
    """Name ranks for a message, as in `rank 3` or `ranks 0-2, 5`."""
    ordered = sorted(set(ranks))
    if len(ordered) < 2:
        return f"rank {ordered[0]}" if ordered else "no rank"
    runs = [run.replace(":", " in steps of ") for run in _runs(ordered)]
    if len(runs) > _MOST_RUNS_SHOWN:
        return f"ranks {', '.join(runs[:_MOST_RUNS_SHOWN])}, ... ({len(ordered)} in all)"
    return f"ranks {', '.join(runs)}"
