"""The script's optimizers, and their settings."""

from __future__ import annotations

import weakref
from typing import Any, Iterable, Iterator

from ddpguard._capture import torch_access

_MOST_OPTIMIZERS, _MOST_VALUES, _LONGEST_SETTINGS = 16, 4, 240
# These choose a kernel or repeat `lr`; they do not change the result.
_IRRELEVANT = frozenset(["params", "foreach", "fused", "capturable", "initial_lr"])


class Optimizers:
    def __init__(self) -> None:
        self.changes = 0
        self._known: list[weakref.ref[Any]] = []

    def add(self, optimizer: Any) -> None:
        self.changes += 1
        if not any(known is optimizer for known in self.living()):
            alive = [known for known in self._known if known() is not None]
            self._known = [*alive, weakref.ref(optimizer)][-_MOST_OPTIMIZERS:]

    def living(self) -> list[Any]:
        return [optimizer for known in self._known if (optimizer := known()) is not None]


optimizers = Optimizers()


def parameters_of(optimizer: Any) -> Iterator[Any]:
    return (p for group in getattr(optimizer, "param_groups", ()) for p in group.get("params", ()))


def _spell(value: Any) -> str | None:
    if isinstance(value, torch_access.torch().Tensor):
        value = value.item() if value.device.type == "cpu" and value.numel() == 1 else None
    if isinstance(value, (tuple, list)) and len(value) <= _MOST_VALUES:
        return "/".join(_spell(item) or "?" for item in value)
    if isinstance(value, bool):
        return str(value)
    return f"{value:g}" if isinstance(value, (int, float)) else None


def describe(chosen: Iterable[Any]) -> str:
    values: dict[str, dict[str, None]] = {}
    for optimizer in chosen:
        values.setdefault("optimizer", {})[type(optimizer).__name__] = None
        for group in optimizer.param_groups:
            for name, value in group.items():
                text = None if name in _IRRELEVANT else _spell(value)
                if text is not None:
                    values.setdefault(str(name), {})[text] = None
    pairs = [f"{name}={', '.join(list(seen)[:_MOST_VALUES])}" for name, seen in values.items()]
    while len(";".join(pairs)) > _LONGEST_SETTINGS:
        pairs.pop()
    return ";".join(pairs)
