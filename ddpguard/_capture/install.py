"""Installs the guard in this process."""

from __future__ import annotations

import os
import sys
from typing import Any

from ddpguard._capture import torch_compat
from ddpguard._capture.comms import backward, completion, ddp, ddp_backward, groups, process_group
from ddpguard._capture.core.failsafe import CALLS, Check
from ddpguard._capture.core.state import guard, safely, warn
from ddpguard._capture.process import (
    attempts,
    devices,
    exits,
    loaders,
    local_rank,
    setup,
    signals,
    stack_publisher,
)
from ddpguard._capture.training import hooks as training
from ddpguard._capture.training import state as training_state
from ddpguard._imports import when_imported
from ddpguard._linux import background, stdio
from ddpguard._model import facts, settings
from ddpguard._record import supervision

_DISABLED = "disabled"

_installed: list[bool] = []
_hooked: list[bool] = []
_inherited: list[object] = []


def install(keywords: dict[str, Any]) -> None:
    chosen = settings.resolve({**guard.keywords, **keywords}, os.environ)
    guard.keywords.update(keywords)
    guard.status.settings = chosen
    if chosen.disable:
        if guard.on:
            guard.status.off = _DISABLED
            safely(attempts.close_record)()
            guard.on, guard.status.off = False, _DISABLED
        return
    if guard.status.off == _DISABLED:
        guard.on, guard.status.off = True, ""
        when_imported("torch", _hook_torch)
    if _installed:
        safely(guard.publish_status)()
        return
    _installed.append(True)
    stdio.reserve_closed_streams()
    guard.on = True
    if supervision.current() is None and os.environ.get("LOCAL_RANK", "0") == "0":
        for message in settings.misspelt_variables(os.environ):
            warn(message)
    when_imported("torch", _hook_torch)


def _after_fork() -> None:
    # To free a CUDA event in a forked child would abort it.
    _inherited.append((completion.queues, guard.recorder, training_state.forget_parent()))
    guard.forget_parent()
    background.forget_parent()
    ddp.ddp_states.clear()
    ddp_backward.running.clear()
    completion.queues = completion.Queues()
    safely(signals.forget_parent)()
    devices.after_fork()


@safely
def _hook_torch(torch: Any) -> None:
    if not sys.platform.startswith("linux") or not torch.distributed.is_available():
        raise RuntimeError("ddpguard needs Linux and a torch with torch.distributed")
    if not _hooked:
        _hooked.append(True)
        _patch_torch()
    if torch.distributed.is_initialized():
        groups.note_earlier_calls()
        setup.after_setup()
    elif guard.status.phase == facts.STARTING:
        stack_publisher.publish_starting_rank()


def _patch_torch() -> None:
    setup.install()
    exits.install()
    for part in (groups, process_group, ddp, backward):
        CALLS(part.install)()
    Check("the recording of epochs and DataLoaders")(loaders.install)()
    Check("the check of samplers and checkpoints")(training.install)()
    Check("the check of the choice of GPU")(devices.install)(attempts.open_record)
    os.register_at_fork(before=devices.before_fork, after_in_child=_after_fork)
    when_imported("argparse", Check("the check of --local_rank")(local_rank.install))
    when_imported("torch._dynamo", safely(torch_compat.hide_from_compiler))
