"""Parameters that an optimizer trains, and that no DDP wrapper owns."""

from __future__ import annotations

import inspect
import sys
import weakref
from typing import Any, Container, Iterator

from ddpguard._capture import torch_access
from ddpguard._capture.training.optimizers import parameters_of
from ddpguard._capture.training.weights import Track
from ddpguard._record import frames

_OUTLIVES_AN_INNER_LOOP = 64  # updates


def find(optimizer: Any, owned: Container[int]) -> list[Any]:
    parameters = parameters_of(optimizer)
    return [p for p in parameters if id(p) not in owned and torch_access.is_whole_parameter(p)]


class Unowned:
    """An optimizer with no parameter of DDP's may fit an input, as an adversarial attack does."""

    def __init__(
        self, track: Track, optimizer: Any, parameters: list[Any], update: int, is_lasting: bool
    ) -> None:
        self.track, self.optimizer, self.is_lasting = track, weakref.ref(optimizer), is_lasting
        self._chosen, self._born = [id(parameter) for parameter in parameters], update

    def tensors(self, update: int) -> list[Any]:
        self.is_lasting |= update >= self._born + _OUTLIVES_AN_INNER_LOOP
        present = {id(parameter): parameter for parameter in parameters_of(self.optimizer())}
        return [present.get(number) for number in self._chosen]


def _variables() -> Iterator[tuple[str, Any]]:
    """Those of the script's running functions, and the attributes of their `self`."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frames.owner(frame.f_code.co_filename) == frames.USER:
            snapshot = frame.f_locals
            variables = dict(snapshot)
            if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                snapshot.clear()  # or this copy would keep the function's tensors alive
            yield from variables.items()
            yield from list(frame.f_globals.items())
            if type(variables.get("self")).__dictoffset__:
                attributes = object.__getattribute__(variables["self"], "__dict__")
                yield from ((f"self.{name}", value) for name, value in list(attributes.items()))
        frame = frame.f_back


def name(parameters: list[Any], wrapped: Any) -> list[str]:
    """An optimizer has no names for them. `wrapped` is the module inside DDP, or None."""
    module = torch_access.torch().nn.Module
    names: dict[int, str] = {}
    for variable, value in [("", wrapped), *_variables()]:
        names.setdefault(id(value), variable)
        if issubclass(type(value), module) and torch_access.is_built(value):
            for path, parameter in module.named_parameters(value, variable):
                names.setdefault(id(parameter), path)
    return [names.get(id(p)) or f"a parameter of shape {list(p.shape)}" for p in parameters]
