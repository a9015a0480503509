"""The hook on `torch.autograd.backward`."""

from __future__ import annotations

from typing import Any

from ddpguard._capture import completion, ddp, torch_access
from ddpguard._capture.guard import absorb, guard, safely
from ddpguard._capture.passes import Armed, Pass
from ddpguard._capture.patching import patch_everywhere
from ddpguard._capture.recorder import Recorder
from ddpguard._capture.torch_access import autograd, gradient_version
from ddpguard._capture.training import state as training
from ddpguard._capture.training.review import Review
from ddpguard._record.view import BACKWARD_DUE


def _begin(recorder: Recorder, roots: Any) -> tuple[Pass | None, Review | None]:
    is_nested = autograd.current_task() != -1
    review = None if is_nested else Review(training.current(), roots)
    if not recorder.flags & BACKWARD_DUE:
        if not ddp.replicas and not is_nested:
            recorder.count_step(0)  # without DDP, each backward pass is a step
        return None, review
    armed: list[Armed] = []
    for replica in tuple(ddp.replicas.values()):
        is_due = replica.armed and replica.recorder is recorder
        if is_due and (first := replica.first_parameter()) is not None:
            armed.append((replica, gradient_version(first)))
    if not armed:
        return None, review
    this = Pass(recorder, armed)
    this.open(roots)
    return this, review


def _wrap_backward(original: Any) -> Any:
    def backward(*args: Any, **kwargs: Any) -> Any:
        recorder, this, review = guard.recorder, None, None
        try:
            if recorder is not None:
                this, review = _begin(recorder, args[0] if args else kwargs.get("tensors"))
        except Exception as error:
            absorb(error)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if this is not None:
                safely(this.close)()
                if this.tickets:
                    completion.fail(this.tickets, error)
            raise
        try:
            if this is not None and guard.on:
                this.end()
            if review is not None and guard.on:
                review.close()
        except Exception as error:
            absorb(error)
        return result

    return backward


def install() -> None:
    autograd.look_up()
    patch_everywhere(torch_access.torch().autograd, "backward", _wrap_backward)
