"""The checks of training that run around one backward pass, other than a nested one."""

from __future__ import annotations

from typing import Any

from ddpguard._capture import torch_access
from ddpguard._capture.training import checks
from ddpguard._capture.training.model import Model
from ddpguard._capture.training.modes import Unobserved
from ddpguard._capture.training.state import State


class Review:
    def __init__(self, state: State, roots: Any) -> None:
        self._state, self._roots = state, roots
        self._models = (self._choose_models() if state.models else None) or []

    @checks.MODELS
    def _choose_models(self) -> list[Model]:
        with torch_access.torch()._C.DisableTorchFunction():
            return [model for model in self._state.models.values() if model.before_backward()]

    def close(self) -> None:
        if self._state.samplers.open:
            self._state.follow_samplers()
        if self._models:
            self._look_at_models()

    @checks.MODELS
    def _look_at_models(self) -> None:
        state = self._state
        with Unobserved():
            state.assign_optimizers(self._models)
            for model in self._models:
                if model.after_backward(self._roots):
                    state.time(model)
