"""Installs the guard in this process."""

from __future__ import annotations

import os
import sys
from typing import Any

from ddpguard import _settings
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
from ddpguard._capture.guard import guard, safely, warn
from ddpguard._capture.training import hooks as training
from ddpguard._capture.training import state as training_state
from ddpguard._imports import when_imported
from ddpguard._record import facts, supervision

_installed: list[bool] = []
_inherited: list[object] = []


def install(keywords: dict[str, Any]) -> None:
    settings = _settings.resolve({**guard.keywords, **keywords}, os.environ)
    guard.keywords.update(keywords)
    guard.status.settings = settings
    if settings.disable:
        if guard.on:
            guard.status.off = "disabled"
            safely(guard.post_status)()
            guard.on, guard.recorder = False, None
        return
    if _installed:
        safely(guard.post_status)()
        return
    _installed.append(True)
    guard.on = True
    if supervision.current() is None and os.environ.get("LOCAL_RANK", "0") == "0":
        for message in _settings.misspelt_variables(os.environ):
            warn(message)
    when_imported("torch", _hook_torch)


def _after_fork() -> None:
    # To free a CUDA event in a forked child would abort it.
    _inherited.append((completion.queues, guard.recorder, training_state.forget_parent()))
    guard.forget_parent()
    ddp.replicas.clear()
    passes.running.clear()
    completion.queues = completion.Queues()
    safely(signals.forget_parent)()
    devices.after_fork()


@safely
def _hook_torch(torch: Any) -> None:
    if not sys.platform.startswith("linux") or not torch.distributed.is_available():
        raise RuntimeError("ddpguard needs Linux and a torch with torch.distributed")
    for part in (lifecycle, groups, collectives, ddp, backward, progress, training, exits):
        part.install()
    devices.install(attempt.open_record)
    os.register_at_fork(before=devices.before_fork, after_in_child=_after_fork)
    when_imported("argparse", safely(flags.install))
    when_imported("torch._dynamo", safely(torch_access.hide_from_compiler))
    if torch.distributed.is_initialized():
        groups.note_earlier_calls()
        lifecycle.after_setup()
    elif guard.status.phase == facts.STARTING:
        probing.publish_starting_rank()
