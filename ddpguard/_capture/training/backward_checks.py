"""The checks of training that run around one backward pass, other than a nested one."""

from __future__ import annotations

from typing import Any

from ddpguard._capture.training import checks, modes
from ddpguard._capture.training.model import Model
from ddpguard._capture.training.state import State


class BackwardChecks:
    def __init__(self, state: State, roots: Any) -> None:
        self._state, self._roots = state, roots
        self._models: list[Model] = []
        self._must_hide = False
        if state.models:
            self._open()

    @checks.MODELS
    def _open(self) -> None:
        self._must_hide = modes.may_be_active()
        if self._must_hide:
            with modes.Unobserved():
                self._choose_models()
        else:
            self._choose_models()

    def _choose_models(self) -> None:
        self._models = [model for model in self._state.models.values() if model.before_backward()]

    def close(self) -> None:
        if self._state.samplers.open:
            self._state.follow_samplers()
        if self._models:
            self._close()

    @checks.MODELS
    def _close(self) -> None:
        if self._must_hide:
            with modes.Unobserved():
                self._look_at_models()
        else:
            self._look_at_models()

    def _look_at_models(self) -> None:
        state = self._state
        state.assign_optimizers(self._models)
        for model in self._models:
            if model.after_backward(self._roots):
                state.time(model)
