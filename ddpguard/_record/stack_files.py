"""Stores the stacks of processes without a record: DataLoader workers, and ranks before set-up."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import Iterator, Optional

from ddpguard._linux import processes
from ddpguard._model.facts import CallSite, Process
from ddpguard._record import codec, folders, layout
from ddpguard._record.writer import create_private

PERIOD = 0.5
_SUFFIX = ".probe"


@dataclass(frozen=True)
class PublishedStack:
    process: Process
    name: str
    parent: Optional[Process] = None  # the rank that a worker serves
    rank: Optional[int] = None  # the rank that a starting process was launched as...
    port: str = ""  # ...and its MASTER_PORT
    thread: int = 0
    at: float = 0.0
    site: CallSite = CallSite()  # noqa: RUF009 - it is immutable


def _name(process: Process) -> str:
    return f"{processes.namespace('pid')}-{process.pid}-{process.started}"


def prefix(process: Process) -> str:
    return os.path.join(folders.local_folder("stacks"), _name(process))


def publish(prefix: str, stack: PublishedStack) -> None:
    with open(create_private(prefix + ".new", os.O_WRONLY | os.O_TRUNC), "wb") as file:
        file.write(codec.dumps(stack))
    os.replace(prefix + ".new", prefix + _SUFFIX)


def withdraw(prefix: str) -> None:
    for suffix in (_SUFFIX, layout.DUMP_SUFFIX, ".new"):
        with contextlib.suppress(OSError):
            os.unlink(prefix + suffix)


def living() -> Iterator[PublishedStack]:
    """Yield the stacks of living processes, and remove the files that killed ones left."""
    folder = folders.local_folder("stacks")
    for name in os.listdir(folder):
        with contextlib.suppress(OSError, ValueError):
            base, suffix = os.path.splitext(name)
            namespace, pid, started = base.split("-")
            process = Process(int(pid), int(started))
            if namespace != processes.namespace("pid"):  # a container that shares this /tmp
                continue
            if not processes.is_alive(process):
                withdraw(os.path.join(folder, base))
            elif suffix == _SUFFIX:
                with open(os.path.join(folder, name), "rb") as file:
                    stack = codec.loads(PublishedStack, file.read())
                yield stack
