"""The hook on `torch.autograd.backward`."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from ddpguard._capture import torch_compat
from ddpguard._capture.comms import completion, ddp
from ddpguard._capture.comms.ddp_backward import Expecting, Pass
from ddpguard._capture.core.failsafe import CALLS, Check
from ddpguard._capture.core.patching import patch_everywhere
from ddpguard._capture.core.recorder import Recorder
from ddpguard._capture.core.state import guard
from ddpguard._capture.torch_compat import autograd, gradient_version
from ddpguard._capture.training import state as training
from ddpguard._capture.training.backward_checks import BackwardChecks
from ddpguard._model.view import BACKWARD_DUE

_TRAINING = Check("the look at each backward pass for silent failures")


@_TRAINING
def _begin_review(roots: Any) -> BackwardChecks | None:
    return BackwardChecks(training.current(), roots) if CALLS.is_on else None


@_TRAINING
def _end_review(review: BackwardChecks) -> None:
    review.close()


@CALLS
def _begin(recorder: Recorder, roots: Any, is_nested: bool, frame: FrameType) -> Pass | None:
    if not recorder.flags & BACKWARD_DUE:
        if not ddp.ddp_states and not is_nested:
            recorder.count_step(0)  # without DDP, each backward pass is a step
        return None
    expects_backward: list[Expecting] = []
    for ddp_state in tuple(ddp.ddp_states.values()):
        if ddp_state.expects_backward and ddp_state.recorder is recorder:
            expects_backward.append((ddp_state, gradient_version(ddp_state.first_parameter())))
    if not expects_backward:
        return None
    this = Pass(recorder, expects_backward, frame)
    this.open(roots)
    return this


_close, _end = CALLS(Pass.close), CALLS(Pass.end)


def _wrap_backward(original: Any) -> Any:
    def backward(*args: Any, **kwargs: Any) -> Any:
        recorder, this, review = guard.recorder, None, None
        if recorder is not None:
            roots = args[0] if args else kwargs.get("tensors")
            is_nested = autograd.current_task() != -1
            review = None if is_nested else _begin_review(roots)
            this = _begin(recorder, roots, is_nested, sys._getframe())
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if this is not None:
                _close(this)
                if this.handles:
                    completion.fail(this.handles, error)
            raise
        if this is not None:
            _end(this)
        if review is not None:
            _end_review(review)
        return result

    return backward


def install() -> None:
    autograd.look_up()
    patch_everywhere(torch_compat.torch().autograd, "backward", _wrap_backward)
