"""Looks at this process's threads: where they are, and whether one could still make a call."""

from __future__ import annotations

import os
import sys
import threading
import time
from types import FrameType
from typing import Any

from ddpguard._capture import raised
from ddpguard._record import facts, frames
from ddpguard._secrets import mask

THREAD_NAME = "ddpguard"
_MOST_THREADS = 6
_WAITING_FILES = tuple(
    os.path.join(os.path.dirname(os.path.abspath(__file__)), f"{name}.py")
    for name in ("collectives", "completion", "ddp")
)
# Their background threads only log, load or feed.
_HARMLESS = frozenset(
    [
        "torch",
        "tqdm",
        "tensorboard",
        "tensorboardX",
        "wandb",
        "mlflow",
        "sentry_sdk",
        "rich",
        "loguru",
        "psutil",
        "debugpy",
        "ipykernel",
        "IPython",
        "zmq",
        "tornado",
        "traitlets",
        "coverage",
        "pytest_timeout",
        "filelock",
        "lightning",
        "pytorch_lightning",
        "lightning_fabric",
        "huggingface_hub",
    ]
) | {frames.STDLIB, frames.OWN}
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


def others_could_call(in_backward: set[int], of_backends: set[threading.Thread]) -> bool:
    """Whether a thread besides the waiting one could run the user's code."""
    threads = {thread.ident: thread for thread in threading.enumerate()}
    waiting = free = 0
    for ident, frame in sys._current_frames().items():
        thread, stack = threads.get(ident), list(frames.walk(frame))
        if thread in of_backends or (thread and thread.name.startswith(THREAD_NAME)):
            continue
        if ident in in_backward or any(file in _WAITING_FILES for file, _, _ in stack):
            waiting += 1
        elif not _is_harmless(thread, stack):
            free += 1
    return free > (0 if waiting else 1)


def any_is_in_a_call() -> bool:
    own = threading.get_ident()
    stacks = (frames.walk(frame) for ident, frame in sys._current_frames().items() if ident != own)
    return any(file in _WAITING_FILES for stack in stacks for file, _, _ in stack)


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def stacks() -> facts.Stacks:
    main = threading.main_thread()
    current = sys._current_frames()
    found = []
    for thread in sorted(threading.enumerate(), key=lambda thread: thread is not main):
        stack = list(frames.walk(current.get(thread.ident or 0)))
        if not thread.name.startswith(THREAD_NAME) and not _is_harmless(thread, stack):
            found.append(facts.Thread(mask(thread.name)[:60], frames.to_site(stack)))
    errors: dict[object, Any] = getattr(sys, "_current_exceptions", dict)()  # Python 3.10
    error = errors.get(main.ident)
    error = error[1] if isinstance(error, tuple) else error
    handling = None if error is None or isinstance(error, raised.CONTROL_FLOW) else error
    return facts.Stacks(
        time.monotonic(), tuple(found[:_MOST_THREADS]), handling and raised.describe(handling)
    )
