"""The script's optimizers: their settings, and the parameters they train that DDP does not own."""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any, Container, Iterable, Iterator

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


def unowned(optimizer: Any, owned: Container[int]) -> list[Any]:
    """Shards are not plain Parameters, or are marked."""
    return [
        parameter
        for parameter in parameters_of(optimizer)
        if id(parameter) not in owned and torch_access.is_whole_parameter(parameter)
    ]


def name_parameters(parameters: list[Any]) -> list[str]:
    """An optimizer has no names, so this searches the heap for the modules that hold them."""
    nn = torch_access.torch().nn
    module, wrapper = nn.Module, nn.parallel.DistributedDataParallel
    variables = {id(value): name for name, value in vars(sys.modules["__main__"]).items()}
    names = {id(p): variables.get(id(p), "") for p in parameters}
    for holder in gc.get_objects():
        is_module = issubclass(type(holder), module) and not issubclass(type(holder), wrapper)
        if is_module and torch_access.is_built(holder):
            prefix = variables.get(id(holder), type(holder).__name__)
            for name, parameter in module.named_parameters(holder, prefix):
                known = names.get(id(parameter))
                if known is not None and (not known or name.count(".") > known.count(".")):
                    names[id(parameter)] = name
    return [names[id(p)] or f"a parameter of shape {list(p.shape)}" for p in parameters]
