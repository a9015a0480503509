"""Passes information between `ddpguard run` and the processes of its command."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass

from ddpguard._model.facts import Process
from ddpguard._record import codec

VARIABLE = "_DDPGUARD_SUPERVISOR"


@dataclass(frozen=True)
class Supervisor:
    process: Process
    python: str  # has ddpguard's dependencies, which the command's own Python may lack
    root: str  # for default run folders, wherever the ranks change directory to
    inbox: str  # ranks append their attempt folders to this file


def current() -> Supervisor | None:
    with contextlib.suppress(KeyError, ValueError):
        return codec.loads(Supervisor, os.fsencode(os.environ[VARIABLE]))
    return None


def unsupervised_environ() -> dict[str, str]:
    """Return the environment for a process in which `sitecustomize` must not install the guard."""
    return {name: value for name, value in os.environ.items() if name != VARIABLE}


def announce(supervisor: Supervisor, attempt: str) -> None:
    with contextlib.suppress(OSError):  # the supervisor may be gone
        file = os.open(supervisor.inbox, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(file, os.fsencode(attempt) + b"\0")
        finally:
            os.close(file)


def announced(supervisor: Supervisor) -> list[str]:
    with contextlib.suppress(OSError), open(supervisor.inbox, "rb") as file:
        return list(dict.fromkeys(map(os.fsdecode, file.read().split(b"\0")[:-1])))
    return []
