"""When to look, and which samples to keep. Both go by counts, so all ranks choose alike."""

from __future__ import annotations

from typing import Generic, TypeVar

T = TypeVar("T")

_INTERVALS = ((8, 1), (256, 16), (1024, 64))  # up to a count, one sample in so many
_LAST_INTERVAL = 256
RUN, TIMED = 128, 16  # of each run of reductions, the last few are timed; any sample ends one
_REVIEWED = 3  # at the end of each run; it takes as many to notice that a script now accumulates


def is_due(count: int) -> bool:
    for limit, interval in _INTERVALS:
        if count <= limit:
            return count % interval == 0
    return count % _LAST_INTERVAL == 0


def skimmed_after(count: int) -> int:
    """How many of the next reductions need no review."""
    return max(0, RUN - _REVIEWED - count % RUN) if count >= _INTERVALS[-1][0] else 0


def untimed_after(count: int) -> int:
    """How many of the steps up to the next reductions need not be timed."""
    return max(0, RUN - TIMED - count % RUN)


class History(Generic[T]):
    """The first items, the latest few, and of those between the ones with the roundest numbers.

    Ranks are looked at at different moments, so the latest alone might not overlap.
    """

    def __init__(self, recent: int, older: int, first: int = 1) -> None:
        self._recent, self._older, self._first = recent, older, first
        self.numbered: tuple[tuple[int, T], ...] = ()  # replaced whole, so any thread may read it

    @property
    def items(self) -> tuple[T, ...]:
        return tuple(item for _, item in self.numbered)

    def add(self, number: int, item: T) -> None:
        entries = [*self.numbered, (number, item)]
        if len(entries) > self._first + self._older + self._recent:
            # Roundness counts for less with age, so that the gaps widen towards the past.
            between = entries[self._first : -self._recent]
            worth = [(n & -n) / (1 + abs(number - n)) for n, _ in between]
            del entries[self._first + worth.index(min(worth))]
        self.numbered = tuple(entries)
