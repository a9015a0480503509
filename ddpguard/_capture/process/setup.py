"""Hooks `init_process_group` and `destroy_process_group`."""

from __future__ import annotations

import inspect
import sys
import threading
import time
from typing import Any

from ddpguard._capture import torch_compat
from ddpguard._capture.comms import functional, group_names, groups
from ddpguard._capture.core import callsites, exceptions
from ddpguard._capture.core.patching import patch_everywhere
from ddpguard._capture.core.state import guard, safely
from ddpguard._capture.process import attempts, devices, exits, launcher, stack_publisher
from ddpguard._capture.training import state as training
from ddpguard._linux import sockets
from ddpguard._model import facts, view
from ddpguard._model.errors import FindingError, in_place_of
from ddpguard._model.finding import Finding


@safely
def _before_setup(original: Any, args: Any, kwargs: Any) -> bool:
    if torch_compat.c10d().is_initialized():
        return False
    try:
        arguments = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
        rendezvous = launcher.describe(arguments)
    except (TypeError, ValueError):  # torch is about to say what is wrong
        return False
    if rendezvous.backend in groups.PRETEND_BACKENDS:
        return False
    if guard.recorder is not None:
        attempts.open_record(rendezvous)
    guard.status.phase, guard.status.rendezvous = facts.SETUP, rendezvous
    group_names.start_over()
    devices.before_setup(rendezvous, arguments.get("device_id"))
    stack_publisher.withdraw()
    attempts.open_record(rendezvous)
    guard.publish_status()
    finding = _own_fault()
    if finding is not None and finding.code not in guard.status.settings.ignore:
        verdict = guard.ask_for_verdict()
        if verdict is not None:
            raise FindingError(verdict)
    return True


def _own_fault() -> Finding | None:
    from ddpguard._diagnose.rules import setup_faults

    assert guard.recorder is not None
    return setup_faults.of_rank(view.Rank(guard.recorder.identity, guard.status))


@safely
def _after_failure(error: Exception) -> Finding | None:
    rendezvous = guard.status.rendezvous
    if rendezvous is None or guard.recorder is None:
        return None
    owner = None
    if "already in use" in str(error).lower():
        owner = sockets.describe_listener(launcher.as_number(rendezvous.values.get("port"), 0))
    changes = {"failure": exceptions.describe_alone(error), "port_owner": owner}
    guard.status.rendezvous = facts.Rendezvous(**{**vars(rendezvous), **changes})
    guard.publish_status()
    # The script may catch this and try again, so it is reported only if the process ends of it.
    return guard.verdict or _own_fault()


@safely
def after_setup() -> None:
    """Also adopts a group that was set up before the guard was installed."""
    c10d, recorder = torch_compat.c10d(), guard.recorder
    if str(c10d.get_backend()) in groups.PRETEND_BACKENDS:
        return
    place = {"rank": c10d.get_rank(), "world_size": c10d.get_world_size()}
    known = recorder and guard.status.phase == facts.SETUP and vars(recorder.identity)
    if not known or any(known[name] != value for name, value in place.items()):
        store = torch_compat.default_store()
        rendezvous = launcher.describe({"backend": c10d.get_backend(), "store": store, **place})
        attempts.open_record(rendezvous)
        guard.status.rendezvous = guard.status.rendezvous or rendezvous
    guard.status.phase = facts.READY
    guard.generation += 1
    guard.publish_status()
    stack_publisher.withdraw()
    groups.adopt_known_groups()
    functional.install()


def _wrap_setup(original: Any) -> Any:
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        if not _before_setup(original, args, kwargs):
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            finding = _after_failure(error)
            if finding is None or finding.code in guard.status.settings.ignore:
                raise
            raise in_place_of(error, finding).with_traceback(error.__traceback__) from None
        after_setup()
        return result

    return init_process_group


@safely
def _before_leaving(group: Any = None) -> bool:
    is_default = group is None or group is torch_compat.distributed().group.WORLD
    if not is_default or guard.recorder is None or guard.status.phase != facts.READY:
        return False
    error = exceptions.that_ended_the_script() or sys.exc_info()[1]
    is_real = error is not None and not isinstance(error, exceptions.CONTROL_FLOW)
    handling = exceptions.describe(error) if error and is_real else None
    leaving = facts.Exit(time.monotonic(), None, callsites.here(), handling)
    training.current().finish(is_clean=not is_real)
    guard.status.leaving = exits.under_way() or leaving
    guard.publish_status()
    verdict = guard.ask_for_verdict()
    is_recovering = error is not None or guard.status.failure is not None
    if verdict is not None and not is_recovering and threading.main_thread().is_alive():
        raise FindingError(verdict)
    return True


@safely
def _after_leaving() -> None:
    guard.status.phase = facts.LEFT
    guard.publish_status()


def _wrap_leaving(original: Any) -> Any:
    def destroy_process_group(*args: Any, **kwargs: Any) -> Any:
        leaves = _before_leaving(*args[:1], **{k: v for k, v in kwargs.items() if k == "group"})
        result = original(*args, **kwargs)
        if leaves:
            _after_leaving()
        return result

    return destroy_process_group


def _wrap_shrink(original: Any) -> Any:
    """Shrinking the default group destroys it, and installs another without a set-up."""

    def shrink_group(*args: Any, **kwargs: Any) -> Any:
        group = original(*args, **kwargs)
        if group is torch_compat.distributed().group.WORLD:
            group_names.start_over()
            after_setup()
        else:
            groups.note_derived(group)
        return group

    return shrink_group


def install() -> None:
    patch_everywhere(torch_compat.c10d(), "shrink_group", _wrap_shrink)
    patch_everywhere(torch_compat.c10d(), "init_process_group", _wrap_setup)
    patch_everywhere(torch_compat.c10d(), "destroy_process_group", _wrap_leaving)
