"""Looks at this process's threads: where they are, and whether one could still make a call."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from ddpguard._capture import torch_compat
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


def others_could_call(
    waiting: set[int], of_backends: set[threading.Thread], of_autograd: set[int]
) -> bool:
    """Return whether a thread besides those that wait in a call could run the user's code."""
    threads, current = {t.ident: t for t in threading.enumerate()}, sys._current_frames()
    is_delegating = not of_autograd.isdisjoint(current)  # `backward` then waits for that thread
    free = 0
    for ident, frame in current.items():
        thread = threads.get(ident)
        if ident in waiting or _is_own(ident, thread) or thread in of_backends:
            continue
        if ident in of_autograd:
            free += 1
        elif not (is_delegating and torch_compat.is_in_backward(frame)):
            free += not _is_harmless(thread, list(frames.walk(frame)))
    return free > (0 if waiting else 1)


def _is_own(ident: int, thread: threading.Thread | None) -> bool:
    is_calling_back = thread is not None and thread.name == CALLBACK_THREAD
    return is_calling_back or background.is_background_thread(ident)


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def stacks(gpu_wait: facts.GpuWait | None = None) -> facts.Stacks:
    """Return the stacks. On a GPU, the main thread's goes on in the thread that runs `backward`."""
    main, current = threading.main_thread(), sys._current_frames()
    threads = {thread.ident: thread for thread in threading.enumerate()}
    name, ours = main.name, list(frames.walk(current.get(main.ident or 0)))
    is_in_backward, others = torch_compat.is_in_backward(current.get(main.ident or 0)), []
    for ident, frame in current.items():
        thread, stack = threads.get(ident), list(frames.walk(frame))
        if thread is main or _is_own(ident, thread):
            continue
        is_native = thread is None or type(thread).__name__ == "_DummyThread"
        if is_native and is_in_backward:
            name, ours, is_in_backward = facts.AUTOGRAD_THREAD, stack + ours, False
        elif not _is_harmless(thread, stack):
            title = mask(thread.name)[:60] if thread else "a native thread"
            others.append(facts.Thread(title, frames.to_site(stack)))
    found = [facts.Thread(mask(name)[:60], frames.to_site(ours)), *others][:_MOST_THREADS]
    errors: dict[object, Any] = getattr(sys, "_current_exceptions", dict)()  # Python 3.10
    error = errors.get(main.ident)
    error = error[1] if isinstance(error, tuple) else error
    handling = None if error is None or isinstance(error, exceptions.CONTROL_FLOW) else error
    described = handling and exceptions.describe(handling)
    return facts.Stacks(time.monotonic(), tuple(found), described, gpu_wait)
