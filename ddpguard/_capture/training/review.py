"""The full look at one backward pass, other than a nested one."""

from __future__ import annotations

from typing import Any

from ddpguard._capture.training.model import Model
from ddpguard._capture.training.state import State


class Review:
    __slots__ = ("_has_begun", "_models", "_roots", "_state", "_unread")

    def __init__(self, state: State, roots: Any) -> None:
        self._state, self._roots = state, roots
        self._models = [model for model in state.models.values() if model.before_backward()]
        self._unread: tuple[Model, ...] = ()
        self._has_begun = False

    def while_waiting(self) -> None:
        """The host is about to be idle until the other ranks' gradients arrive."""
        held_up = [model for model in self._models if model.is_held_up]
        if held_up:
            self._look_at(held_up)
            self._models = [model for model in self._models if model not in held_up]

    def close(self) -> None:
        self._look_at(self._models)
        for model in self._unread:
            model.read_gradients()

    def _look_at(self, models: list[Model]) -> None:
        state = self._state
        if not self._has_begun:
            self._has_begun = True
            state.assign_optimizers(self._models)
            state.samplers.after_backward()
        for model in models:
            if model.after_backward(self._roots):
                state.time(model)
                self._unread += () if model.drops_gradients else (model,)
