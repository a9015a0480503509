"""Gives each process group a name on which all of its members agree, if it is this job's."""

from __future__ import annotations

import collections
import re
import weakref
from typing import Any

from ddpguard._capture import torch_compat

_TORCHS_NAME = re.compile(r"[0-9a-f]+")  # a count, or a hash

_names: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
_counts: collections.Counter[tuple[int, ...]] = collections.Counter()


def start_over() -> None:
    _counts.clear()


def note_created(group: Any, name: str | None) -> None:
    """Note a group's name, or None for a group that also has processes of another job."""
    _names[group] = name


def note_derived(group: Any) -> None:
    """Name a group that was split or shrunk from another.

    torch's own name is a hash of each rank's number of groups, in which members may differ.
    """
    described = torch_compat.describe_group(group)
    if described is not None and not described[0].isdigit() and group not in _names:
        members = tuple(described[1])
        _counts[members] += 1
        _names[group] = f"derived-{_counts[members]}"


def name_earlier_groups() -> None:
    for group in torch_compat.known_groups():
        described = torch_compat.describe_group(group)
        if described is not None and _TORCHS_NAME.fullmatch(described[0]):
            note_derived(group)


def name_of(group: Any, torchs_name: str, ranks: list[int], rank: int, size: int) -> str | None:
    """Return None if `ranks` are not ranks of this job, in which this is `rank` of `size`.

    RLHF trainers build such a group to send weights to an inference server.
    """
    if max(ranks, default=size) >= size or ranks[group.rank() :][:1] != [rank]:
        return None
    return _names.get(group, torchs_name if _TORCHS_NAME.fullmatch(torchs_name) else None)
