"""Records how this process ends. It leaves `sys.excepthook` to the script and to torch."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import dis
import os
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from ddpguard._capture.core import callsites, exceptions
from ddpguard._capture.core.patching import before, patch
from ddpguard._capture.core.state import guard, safely, signal_handler_codes
from ddpguard._capture.process import attempts, devices, launcher, loaders, signals, stack_publisher
from ddpguard._capture.training import state as training
from ddpguard._model import facts

_MULTIPROCESSING = os.sep + "multiprocessing" + os.sep
_real_exit = os._exit


class _Ending:
    """What is known so far. The script may yet catch the SystemExit."""

    def __init__(self) -> None:
        self.pid = 0
        self.asked: facts.Exit | None = None
        self.uncaught: facts.Raised | None = None
        self.outermost: FrameType | None = None

    def of_this_process(self) -> _Ending:
        if self.pid != os.getpid():
            self.pid, self.asked, self.uncaught, self.outermost = os.getpid(), None, None, None
        frame = self.outermost
        if frame and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
            self.asked = None  # the script caught the SystemExit, and ran to its end
        return self


_ending = _Ending()


def _status(code: Any) -> int:
    return 0 if code is None else code & 0xFF if isinstance(code, int) else 1


def _caller() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ddpguard."):
        frame = frame.f_back
    return frame.f_code.co_filename


def _request(code: Any) -> None:
    ending, caller, error = _ending.of_this_process(), _caller(), sys.exc_info()[1]
    is_launcher = _MULTIPROCESSING in caller
    if is_launcher and error is None:
        if ending.asked is None or ending.asked.status != _status(code):
            ending.asked = facts.Exit(time.monotonic(), _status(code))
        return
    is_real = not isinstance(error, (SystemExit, *exceptions.CONTROL_FLOW))
    handling = exceptions.describe(error) if error and is_real else None
    if is_launcher:  # torch's spawn catches the exception to pass it to the parent
        ending.uncaught = handling
    handlers = signal_handler_codes()
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    on_signal, ending.outermost = any(frame.f_code in handlers for frame in stack), stack[-1]
    ending.asked = facts.Exit(
        time.monotonic(), _status(code), callsites.here(), handling, on_signal
    )


def under_way() -> facts.Exit | None:
    """The exit that the script asked for, once its exit handlers are running."""
    return None if threading.main_thread().is_alive() else _ending.of_this_process().asked


@safely
def _before_exit(code: Any = None, *_: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        _request(code)


@safely
def _before_print_exc(*_: Any, **__: Any) -> None:
    error = sys.exc_info()[1]
    if error is not None and _caller().endswith(_MULTIPROCESSING + "process.py"):
        _ending.of_this_process().uncaught = exceptions.describe(error)


@safely
def _finish() -> bool:
    """Whether the process must fail, though the script thinks that all went well."""
    stack_publisher.withdraw()
    status, ending = guard.status, _ending.of_this_process()
    error = exceptions.that_ended_the_script()
    status.uncaught = (
        status.uncaught or ending.uncaught or (exceptions.describe(error) if error else None)
    )
    asked = ending.asked or facts.Exit(0.0)
    failed = status.uncaught is not None or bool(asked.status)
    if guard.recorder is None and not _needs_record(failed):
        return False
    status.exit = facts.Exit(
        time.monotonic(), asked.status, asked.site, asked.handling, asked.on_signal
    )
    devices.before_ending(failed)
    attempts.open_record()
    training.current().finish(is_clean=not failed)
    guard.publish_status()
    verdict = guard.ask_for_verdict()
    if guard.heartbeat is not None:
        guard.heartbeat.stop()  # a daemon thread inside torch can abort the interpreter's shutdown
    return verdict is not None and not failed


def _needs_record(failed: bool) -> bool:
    """For a process that never set up a group."""
    known = guard.status.devices
    if stack_publisher.is_worker() or guard.status.phase != facts.STARTING:
        return False
    if failed and (known.late_change or devices.has_unused_change()):
        return True
    trained_alone = known.flag is not None and not known.flag.passed and loaders.has_trained()
    is_one_of_many = launcher.as_number(os.environ.get("WORLD_SIZE"), 1) > 1
    is_child = getattr(sys.modules.get("multiprocessing"), "parent_process", bool)()
    return (
        (failed or trained_alone)
        and is_one_of_many
        and not is_child
        and launcher.is_launched_rank()
    )


def _at_exit() -> None:
    signals.leave_crashes_to_others()
    if _finish():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        _real_exit(1)  # an exit handler has no other way to change the status


def _wrap_hard_exit(original: Any) -> Any:
    def hard_exit(status: int) -> Any:
        safely(_request)(status)
        return original(1 if _finish() else status)

    return hard_exit


def install() -> None:
    atexit.register(_at_exit)
    patch(sys, "exit", before(_before_exit))
    patch(os, "_exit", _wrap_hard_exit)
    patch(traceback, "print_exc", before(_before_print_exc))
    if hasattr(builtins, "exit"):
        patch(type(builtins.exit), "__call__", before(lambda _, code=None: _before_exit(code)))
