"""Groups ranks into sides that agree among themselves, and picks the sides to blame."""

from __future__ import annotations

from typing import Callable, Hashable, Iterable, Sequence, Sized, TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def sides_of(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Group the items with equal keys. The smallest side comes first, as the helpers below need."""
    return sorted(grouped(items, key).values(), key=len)


def has_majority(sides: Sequence[Sized]) -> bool:
    return len(sides) > 1 and len(sides[-1]) > len(sides[-2])


def minority(sides: Sequence[Sequence[int]]) -> list[int]:
    """Return the ranks outside the largest side, or all ranks if no side is the largest."""
    return sorted(rank for side in (sides[:-1] if has_majority(sides) else sides) for rank in side)
