"""Where the checks of training meet torch. None of these hooks is inside a compiled graph."""

from __future__ import annotations

import sys
from threading import get_ident
from time import monotonic
from typing import Any

from ddpguard._capture import torch_compat
from ddpguard._capture.comms import ddp
from ddpguard._capture.core import callsites
from ddpguard._capture.core.patching import before, patch
from ddpguard._capture.core.state import guard, warn
from ddpguard._capture.training import checks, state, unowned
from ddpguard._capture.training.optimizers import optimizers
from ddpguard._model.training import Load


def _before_forward(ddp_state: ddp.DdpState) -> None:
    if not _note_forward(ddp_state):
        ddp_state.inputs = None  # no check will let go of them


@checks.MODELS
def _note_forward(ddp_state: ddp.DdpState) -> bool:
    known = state.current()
    model = known.model_of(ddp_state)
    if model is not None:
        model.before_forward()
    known.time_forward()
    return model is not None


@checks.MODELS
def _note_wrapper(ddp_state: ddp.DdpState) -> None:
    state.current().model_of(ddp_state)


@checks.CLAIMS
def claim(values: dict[str, Any]) -> None:
    step = guard.recorder.step if guard.recorder else 0
    for name, value in values.items():
        if not state.current().claims.add(name, value, step) and not _refused:
            _refused.append(name)
            reason = (
                f"assert_same has no room for more names and lines; {name[:60]!r} is not checked, "
                "nor any new one after it"
            )
            guard.note_unchecked(reason)
            warn(reason)


_refused: list[str] = []


@checks.OPTIMIZERS
def _before_new_parameters(optimizer: Any, *_: Any, **__: Any) -> None:
    optimizers.add(optimizer)


def _note_load(what: str) -> None:
    if guard.recorder is not None:
        known = state.current()
        step = max([guard.recorder.step, *(model.step for model in known.models.values())])
        known.note_load(Load(what, step, callsites.here()))


@checks.LOADS
def _before_model_load(module: Any, *_: Any, **__: Any) -> None:
    """Before there is a wrapper it does not count, since DDP then copies rank 0's weights."""
    owned = {id(p()) for ddp_state in list(ddp.ddp_states.values()) for p in ddp_state.parameters}
    owned.discard(id(None))
    if owned and any(id(parameter) in owned for _, parameter in unowned.parameters_in(module)):
        _note_load("model")


@checks.LOADS
def _before_optimizer_load(*_: Any, **__: Any) -> None:
    _note_load("optimizer")


@checks.SAMPLERS
def _after_shuffle(sampler: Any, indices: Any) -> None:
    if guard.recorder is not None:
        state.current().samplers.begin(sampler, indices, guard.recorder.step + 1)


def _wrap_shuffle(original: Any) -> Any:
    def shuffle(self: Any) -> Any:
        indices = original(self)
        _after_shuffle(self, indices)
        return indices

    return shuffle


@checks.MODELS
def _after_fetch(seconds: float) -> None:
    known = state.current()
    if known.stopwatch is not None:
        known.stopwatch.loading += seconds
    for model in known.models.values():
        if model.ddp_state.inputs is not None or model.sampled is not None:
            model.between_steps()


def _wrap_fetch(original: Any) -> Any:
    def fetch(self: Any) -> Any:
        recorder = guard.recorder
        if recorder is None:
            return original(self)
        began = monotonic()
        batch = original(self)
        if get_ident() in recorder.main_threads:
            _after_fetch(monotonic() - began)
        return batch

    return fetch


def install() -> None:
    torch = torch_compat.torch()
    ddp.on_new.append(_note_wrapper)
    ddp.on_forward.append(_before_forward)
    patch(torch.optim.Optimizer, "add_param_group", before(_before_new_parameters))
    patch(torch.optim.Optimizer, "load_state_dict", before(_before_optimizer_load))
    patch(torch.nn.Module, "load_state_dict", before(_before_model_load))
    patch(torch.utils.data.distributed.DistributedSampler, "__iter__", _wrap_shuffle)
    module, iterator = torch_compat.LOADER_ITERATOR
    patch(getattr(sys.modules[module], iterator), "__next__", _wrap_fetch)
