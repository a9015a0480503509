"""Walks the containers in which scripts keep their inputs and their settings."""

from __future__ import annotations

import collections
import enum
import types
from typing import Any, Iterator

from ddpguard._capture import torch_access

_DEEPEST = 8
_NO_CONTAINERS = (type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


def _children(value: Any) -> Iterator[tuple[str, Any]] | None:
    """It runs none of the script's own code, which might count or consume what is read."""
    kind = type(value)
    if issubclass(kind, collections.UserDict):
        value, kind = value.data, type(value.data)
    if issubclass(kind, dict):
        return ((f"[{key!r}]", item) for key, item in dict.items(value))
    if issubclass(kind, (list, tuple)):
        items = list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
        return ((f"[{index}]", item) for index, item in enumerate(items))
    torch = torch_access.torch()
    if issubclass(kind, (torch.Tensor, torch.nn.Module, *_NO_CONTAINERS)):
        return None
    if hasattr(kind, "__dataclass_fields__"):
        return ((f".{name}", getattr(value, name, None)) for name in kind.__dataclass_fields__)
    if kind.__dictoffset__:
        fields = object.__getattribute__(value, "__dict__")
        return ((f".{name}", item) for name, item in fields.items()) if fields else None
    return None


def leaves(value: Any, path: str, most_visits: int) -> list[tuple[str, Any]]:
    """Each with its path, such as `batch['image']`."""
    found, visits = [], 0
    unfinished: list[tuple[str, Iterator[tuple[str, Any]]]] = [("", iter([(path, value)]))]
    while unfinished and visits < most_visits:
        prefix, rest = unfinished[-1]
        child = next(rest, None)
        if child is None:
            unfinished.pop()
            continue
        visits += 1
        children = _children(child[1]) if len(unfinished) < _DEEPEST else None
        if children is None:
            found.append((prefix + child[0], child[1]))
        else:
            unfinished.append((prefix + child[0], children))
    return found
