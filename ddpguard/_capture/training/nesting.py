"""Walks the containers in which scripts keep their inputs and their settings."""

from __future__ import annotations

import collections
import enum
import functools
import io
import logging
import types
from typing import Any, Iterator

from ddpguard._capture import torch_access

_DEEPEST = 8
_NO_CONTAINERS = (
    type,
    enum.Enum,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    logging.Logger,
    io.IOBase,
)


def _is_cache(kind: type, name: object) -> bool:
    is_computed = isinstance(vars(kind).get(str(name)), functools.cached_property)
    return is_computed or (str(name).startswith("_") and "cache" in str(name))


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
        kept = [(f".{n}", item) for n, item in list(fields.items()) if not _is_cache(kind, n)]
        return iter(kept) if kept else None
    return None


def leaves(value: Any, path: str, most_visits: int) -> list[tuple[str, Any]]:
    """Each with its path, such as `batch['image']`."""
    found, visits = [], 0
    unfinished: list[tuple[str, int, Iterator[tuple[str, Any]]]] = [("", 0, iter([(path, value)]))]
    while unfinished and visits < most_visits:
        prefix, _, rest = unfinished[-1]
        child = next(rest, None)
        if child is None:
            unfinished.pop()
            continue
        visits += 1
        children = _children(child[1]) if len(unfinished) < _DEEPEST else None
        if children is None:
            found.append((prefix + child[0], child[1]))
        elif all(id(child[1]) != parent for _, parent, _ in unfinished):
            unfinished.append((prefix + child[0], id(child[1]), children))
    return found
