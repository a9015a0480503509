"""The hook on `torch.autograd.backward`."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from ddpguard._capture import completion, ddp, torch_access
from ddpguard._capture.failsafe import CALLS, Check
from ddpguard._capture.guard import guard
from ddpguard._capture.passes import Armed, Pass
from ddpguard._capture.patching import patch_everywhere
from ddpguard._capture.recorder import Recorder
from ddpguard._capture.torch_access import autograd, gradient_version
from ddpguard._capture.training import state as training
from ddpguard._capture.training.review import Review
from ddpguard._record.view import BACKWARD_DUE

_TRAINING = Check("the look at each backward pass for silent failures")


@_TRAINING
def _begin_review(roots: Any) -> Review | None:
    return Review(training.current(), roots) if CALLS.is_on else None


@_TRAINING
def _end_review(review: Review) -> None:
    review.close()


@CALLS
def _begin(recorder: Recorder, roots: Any, is_nested: bool, frame: FrameType) -> Pass | None:
    if not recorder.flags & BACKWARD_DUE:
        if not ddp.replicas and not is_nested:
            recorder.count_step(0)  # without DDP, each backward pass is a step
        return None
    armed: list[Armed] = []
    for replica in tuple(ddp.replicas.values()):
        if replica.armed and replica.recorder is recorder:
            armed.append((replica, gradient_version(replica.first_parameter())))
    if not armed:
        return None
    this = Pass(recorder, armed, frame)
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
                if this.tickets:
                    completion.fail(this.tickets, error)
            raise
        if this is not None:
            _end(this)
        if review is not None:
            _end_review(review)
        return result

    return backward


def install() -> None:
    autograd.look_up()
    patch_everywhere(torch_access.torch().autograd, "backward", _wrap_backward)
