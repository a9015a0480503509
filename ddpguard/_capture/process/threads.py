"""Looks at this process's threads: where they are, and whether one could still make a call."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from ddpguard._capture.core import exceptions
from ddpguard._capture.core.monitor_link import CALLBACK_THREAD
from ddpguard._linux import background
from ddpguard._model import facts
from ddpguard._model.secrets import mask
from ddpguard._record import frames

_MOST_THREADS = 6
# Their background threads only log, load or feed.
_HARMLESS = {
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "huggingface_hub", "filelock"),
    *("tqdm", "rich", "loguru", "tensorboard", "tensorboardX", "wandb", "mlflow", "sentry_sdk"),
    *("debugpy", "ipykernel", "IPython", "zmq", "tornado", "traitlets"),
    *("coverage", "pytest_timeout", "psutil", frames.STDLIB, frames.OWN),
}
_RUNS_CALLBACKS = ("/asyncio/", "/socketserver.py", "/sched.py")


def _is_harmless(thread: threading.Thread | None, stack: list[frames.RawFrame]) -> bool:
    if isinstance(thread, threading.Timer) or thread is threading.main_thread():
        return False
    owners = {frames.owner(file) for file, _, _ in stack}
    if "ipykernel" not in owners and any(
        mark in f for f, _, _ in stack for mark in _RUNS_CALLBACKS
    ):
        return False
    return owners <= _HARMLESS and not any("/torch/distributed/" in file for file, _, _ in stack)


def by_frame() -> dict[int, int]:
    """Return the thread of each frame that is running, by the frame's id."""
    return {
        id(frame): ident
        for ident, innermost in sys._current_frames().items()
        for frame, _ in traceback.walk_stack(innermost)
    }


def others_could_call(waiting: set[int], of_backends: set[threading.Thread]) -> bool:
    """Return whether a thread besides those that wait in a call could run the user's code."""
    threads = {thread.ident: thread for thread in threading.enumerate()}
    free = 0
    for ident, frame in sys._current_frames().items():
        thread = threads.get(ident)
        is_own = background.is_background_thread(ident) or (
            thread and thread.name == CALLBACK_THREAD
        )
        if ident not in waiting and not is_own and thread not in of_backends:
            free += not _is_harmless(thread, list(frames.walk(frame)))
    return free > (0 if waiting else 1)


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def stacks() -> facts.Stacks:
    main = threading.main_thread()
    current = sys._current_frames()
    found = []
    for thread in sorted(threading.enumerate(), key=lambda thread: thread is not main):
        stack = list(frames.walk(current.get(thread.ident or 0)))
        if thread.name != CALLBACK_THREAD and not _is_harmless(thread, stack):
            found.append(facts.Thread(mask(thread.name)[:60], frames.to_site(stack)))
    errors: dict[object, Any] = getattr(sys, "_current_exceptions", dict)()  # Python 3.10
    error = errors.get(main.ident)
    error = error[1] if isinstance(error, tuple) else error
    handling = None if error is None or isinstance(error, exceptions.CONTROL_FLOW) else error
    return facts.Stacks(
        time.monotonic(), tuple(found[:_MOST_THREADS]), handling and exceptions.describe(handling)
    )
