"""Publishes the stack of a process that keeps no record: a loader worker, or a rank that starts."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from ddpguard._capture.core.failsafe import Check
from ddpguard._capture.core.state import guard
from ddpguard._capture.process import launcher, signals, threads
from ddpguard._linux import background, processes
from ddpguard._model.facts import Process
from ddpguard._record import frames, stack_files

_STACKS = Check("the recording of loader workers' and starting ranks' stacks")


class _Publisher:
    def __init__(self, name: str, parent: Process | None = None, rank: int | None = None) -> None:
        self.process, self.name, self.parent, self.rank = processes.current(), name, parent, rank
        self.prefix = stack_files.prefix(self.process)
        self.stopping = threading.Event()
        self.lock = threading.Lock()
        signals.dump_into(self.prefix)
        background.Task(self._run)

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # a missing stack is no reason to bother anyone
            self._publish([])
            while not self.stopping.wait(stack_files.PERIOD):
                self._publish(list(frames.walk(threads.main_frame())))

    def _publish(self, stack: list[frames.RawFrame]) -> None:
        published = stack_files.PublishedStack(
            self.process,
            self.name,
            self.parent,
            self.rank,
            os.environ.get("MASTER_PORT", ""),
            threading.get_native_id() if signals.can_dump() else 0,
            time.monotonic(),
            frames.to_site(stack),
        )
        with self.lock:
            if not self.stopping.is_set():
                stack_files.publish(self.prefix, published)


class _Running:
    publisher: _Publisher | None = None


def is_worker() -> bool:
    publisher = guard.process.part(_Running).publisher
    return publisher is not None and publisher.parent is not None


def withdraw() -> None:
    publisher = guard.process.part(_Running).publisher
    if publisher is not None:
        with publisher.lock:
            publisher.stopping.set()
            stack_files.withdraw(publisher.prefix)


@_STACKS
def publish_starting_rank() -> None:
    running = guard.process.part(_Running)
    if guard.recorder is None and running.publisher is None and launcher.is_launched_rank():
        with contextlib.suppress(OSError):
            rank = launcher.as_number(os.environ[launcher.rank_variable()], -1)
            running.publisher = _Publisher("starting", rank=rank)


@_STACKS
def publish_worker() -> None:
    import multiprocessing

    withdraw()
    parent = getattr(multiprocessing.parent_process(), "pid", None) or os.getppid()
    with contextlib.suppress(OSError):
        guard.process.part(_Running).publisher = _Publisher(
            "DataLoader worker", processes.identify(parent)
        )
