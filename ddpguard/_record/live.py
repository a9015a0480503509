"""Manages the folders on a host's own disk in which ranks keep their records while they run.

A run folder is often on NFS or Lustre, where a write to a mapped file can block, or end in SIGBUS.
So ranks never touch it: each attempt has a live folder in /tmp, which the monitor copies.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
import time

from ddpguard._record import flight_dumps, folders, layout, monitor_launch
from ddpguard._record.writer import create_private

_LIVE, _COPY_FILE = "live", "copied-to"
_KEPT, _KEPT_WITH_RECORDS, _KEPT_FOR, _MAY_BE_STARTING_FOR = 256, 8, 24 * 3600, 60


def create(attempt: folders.AttemptDescription) -> str:
    path = tempfile.mkdtemp(prefix="attempt", dir=folders.local_folder(_LIVE))
    folders.write_attempt(path, dataclasses.replace(attempt, live=os.path.basename(path)))
    return path


def path_of(name: str) -> str:
    return os.path.join(folders.local_root(), _LIVE, os.path.basename(name))


def original_of(attempt: folders.AttemptDescription) -> str | None:
    """Return the live folder behind a copy, while it is on this host and holds records."""
    path = path_of(attempt.live)
    original = folders.read_attempt(path) if attempt.live and has_records(path) else None
    return path if original == attempt else None


def has_records(path: str) -> bool:
    with contextlib.suppress(OSError):
        return any(name.endswith(layout.RING_SUFFIX) for name in os.listdir(path))
    return False


def copy_of(path: str) -> str:
    """Return the attempt's folder within the run folder, or an empty string if there is none."""
    with contextlib.suppress(OSError), open(os.path.join(path, _COPY_FILE), "rb") as file:
        return os.fsdecode(file.read())
    return ""


def run_folder_of(path: str) -> str:
    return os.path.dirname(copy_of(path))


def set_copy(path: str, copy: str) -> None:
    draft = os.path.join(path, folders.DRAFT_PREFIX)
    with open(create_private(draft, os.O_WRONLY | os.O_TRUNC), "wb") as file:
        file.write(os.fsencode(copy))
    os.replace(draft, os.path.join(path, _COPY_FILE))


def remove_records(prefixes: list[str]) -> None:
    """Remove records, each ring first, so that a reader who finds a ring also finds the rest."""
    for prefix in prefixes:
        for suffix in layout.SUFFIXES:
            with contextlib.suppress(OSError):
                os.unlink(prefix + suffix)
        flight_dumps.remove(prefix)


def prune() -> None:
    """Remove old folders. Those of a job that was killed with its monitor still hold records."""
    ages = {}
    for entry in list(os.scandir(folders.local_folder(_LIVE))):
        with contextlib.suppress(OSError):
            ages[entry.path] = time.time() - entry.stat().st_mtime
    with_records = 0
    for number, path in enumerate(sorted(ages, key=ages.__getitem__), 1):
        with contextlib.suppress(OSError):
            if ages[path] < _MAY_BE_STARTING_FOR or monitor_launch.is_running(path):
                continue
            is_large = has_records(path)
            with_records += is_large
            is_surplus = with_records > _KEPT_WITH_RECORDS if is_large else number > _KEPT
            if is_surplus or ages[path] > _KEPT_FOR:
                shutil.rmtree(path)
