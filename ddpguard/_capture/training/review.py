"""The checks of training that run around one backward pass, other than a nested one."""

from __future__ import annotations

from typing import Any

from ddpguard._capture.training.state import State


class Review:
    def __init__(self, state: State, roots: Any) -> None:
        self._state, self._roots = state, roots
        self._models = [model for model in state.models.values() if model.before_backward()]

    def close(self) -> None:
        state = self._state
        state.assign_optimizers(self._models)
        state.samplers.after_backward()
        for model in self._models:
            if model.after_backward(self._roots):
                state.time(model)
