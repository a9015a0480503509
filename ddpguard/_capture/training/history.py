"""Decides when to sample and which samples to keep, by counts, so all ranks choose alike."""

from __future__ import annotations

from typing import Generic, TypeVar

T = TypeVar("T")

_INTERVALS = ((8, 1), (256, 16), (1024, 64))  # up to a count, one sample in so many
_LAST_INTERVAL = 256
RUN, TIMED = 128, 16  # of each run of reductions, the last few are timed; any sample ends one


def is_due(count: int) -> bool:
    for limit, interval in _INTERVALS:
        if count <= limit:
            return count % interval == 0
    return count % _LAST_INTERVAL == 0


class History(Generic[T]):
    """Keeps the first items, the latest few, and between them those with the roundest numbers.

    Ranks are read at different moments, so the latest alone might not overlap.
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
