"""Installs the guard in this process."""

from __future__ import annotations

import os
import sys
from typing import Any

from ddpguard import _background, _settings, _stdio
from ddpguard._capture import (
    attempt,
    backward,
    collectives,
    completion,
    ddp,
    devices,
    exits,
    flags,
    groups,
    lifecycle,
    passes,
    probing,
    progress,
    signals,
    torch_access,
)
from ddpguard._capture.failsafe import CALLS, Check
from ddpguard._capture.guard import guard, safely, warn
from ddpguard._capture.training import hooks as training
from ddpguard._capture.training import state as training_state
from ddpguard._imports import when_imported
from ddpguard._record import facts, supervision

_DISABLED = "disabled"

_installed: list[bool] = []
_hooked: list[bool] = []
_inherited: list[object] = []


def install(keywords: dict[str, Any]) -> None:
    settings = _settings.resolve({**guard.keywords, **keywords}, os.environ)
    guard.keywords.update(keywords)
    guard.status.settings = settings
    if settings.disable:
        if guard.on:
            guard.status.off = _DISABLED
            safely(attempt.close_record)()
            guard.on, guard.status.off = False, _DISABLED
        return
    if guard.status.off == _DISABLED:
        guard.on, guard.status.off = True, ""
        when_imported("torch", _hook_torch)
    if _installed:
        safely(guard.post_status)()
        return
    _installed.append(True)
    _stdio.reserve_closed_streams()
    guard.on = True
    if supervision.current() is None and os.environ.get("LOCAL_RANK", "0") == "0":
        for message in _settings.misspelt_variables(os.environ):
            warn(message)
    when_imported("torch", _hook_torch)


def _after_fork() -> None:
    # To free a CUDA event in a forked child would abort it.
    _inherited.append((completion.queues, guard.recorder, training_state.forget_parent()))
    guard.forget_parent()
    _background.forget_parent()
    ddp.replicas.clear()
    passes.running.clear()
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
        lifecycle.after_setup()
    elif guard.status.phase == facts.STARTING:
        probing.publish_starting_rank()


def _patch_torch() -> None:
    lifecycle.install()
    exits.install()
    for part in (groups, collectives, ddp, backward):
        CALLS(part.install)()
    Check("the recording of epochs and DataLoaders")(progress.install)()
    Check("the check of samplers and checkpoints")(training.install)()
    Check("the check of the choice of GPU")(devices.install)(attempt.open_record)
    os.register_at_fork(before=devices.before_fork, after_in_child=_after_fork)
    when_imported("argparse", Check("the check of --local_rank")(flags.install))
    when_imported("torch._dynamo", safely(torch_access.hide_from_compiler))
