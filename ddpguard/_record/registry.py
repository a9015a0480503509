"""Lets the ranks of one job find the same live folder before any store exists.

The registry is one small file on the host, changed under a lock. A rank joins an attempt that has
its rendezvous key and is still forming; otherwise it starts a new one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import time
from dataclasses import dataclass, field
from typing import Iterator, List, Optional

from ddpguard._linux import processes
from ddpguard._model import facts, view
from ddpguard._model.errors import RunFolderError
from ddpguard._record import codec, folders, live
from ddpguard._record.reader import RecordReader, record_prefixes
from ddpguard._record.writer import create_private

_MOST_ENTRIES = 256
_LOCK_PATIENCE = 10.0


@dataclass(frozen=True)
class Entry:
    key: str
    attempt: str
    run: str
    lineage: List[str]  # launchers and processes; attempts that share one are of one run
    last_joined: int = 0  # clock ticks after boot
    dir: Optional[str] = None  # the setting that holds for its run


@dataclass
class _Registry:
    entries: List[Entry] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    key: str
    identity: facts.Identity
    lineage: List[str]
    folder: str | None  # the `dir` setting
    root: str  # where default run folders go
    supervisor: facts.Process | None = None


@contextlib.contextmanager
def _locked() -> Iterator[_Registry]:
    path = os.path.join(folders.local_folder(), "attempts.json")
    with open(create_private(path, os.O_RDWR), "r+b") as file:
        deadline = time.monotonic() + _LOCK_PATIENCE
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise OSError(f"another process keeps {path} locked") from None
                time.sleep(0.002)
        try:
            registry = codec.loads(_Registry, file.read())
        except ValueError:
            registry = _Registry()
        try:
            yield registry
            file.seek(0)
            file.write(codec.dumps(_Registry(registry.entries[-_MOST_ENTRIES:])))
            file.truncate()
            file.flush()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a process forked meanwhile shares the descriptor


@contextlib.contextmanager
def join(request: Request) -> Iterator[str]:
    """Yields the attempt folder. Create the rank's record in it before leaving the block."""
    with _locked() as registry:
        entries = registry.entries
        same_key = (entry for entry in entries if entry.key == request.key)
        entry = next((e for e in same_key if _welcomes(e, request.identity)), None)
        if entry is None:
            entry = _start(request, entries)
            entries.append(entry)
        lineage = sorted({*entry.lineage, *request.lineage})
        entries[entries.index(entry)] = dataclasses.replace(
            entry, lineage=lineage, last_joined=processes.ticks_since_boot()
        )
        yield entry.attempt


def _start(request: Request, entries: list[Entry]) -> Entry:
    related = (entry for entry in reversed(entries) if set(entry.lineage) & set(request.lineage))
    earlier = next((entry for entry in related if request.folder in (None, entry.dir)), None)
    attempt = dataclasses.replace(
        folders.describe_attempt(earlier.run if earlier else "", request.supervisor),
        previous=os.path.basename(earlier.attempt) if earlier else "",
        dir=earlier.dir if earlier else request.folder,
        root=request.root,
        ancestors=processes.ancestors(),
    )
    return Entry(request.key, live.create(attempt), attempt.run, [], dir=attempt.dir)


def has_rank_among(candidates: set[facts.Process]) -> bool:
    """Return whether one of these processes is a rank of a job that is running on this host."""
    with _locked() as registry:
        entries = registry.entries
    for entry in entries:
        attempt = folders.read_attempt(entry.attempt) if live.has_records(entry.attempt) else None
        for member in _members(entry) if attempt and attempt.is_local else ():
            process = member.identity.process
            if process in candidates and member.status.phase == facts.READY:
                return processes.is_alive(process)
    return False


def _members(entry: Entry) -> list[view.Rank]:
    members = []
    with contextlib.suppress(OSError, RunFolderError):
        for prefix in record_prefixes(entry.attempt):
            with contextlib.closing(RecordReader(prefix)) as reader:
                members.append(reader.read(depth=4))
    return members


def _welcomes(entry: Entry, newcomer: facts.Identity) -> bool:
    members = _members(entry)
    alive = [
        member
        for member in members
        if member.status.phase != facts.CLOSED and processes.is_alive(member.identity.process)
    ]
    # The attempt of a rank that failed at once is still this job's, if their lives overlapped.
    if not members or not (alive or newcomer.process.started < entry.last_joined):
        return False
    if any(member.identity.process == newcomer.process for member in members):
        return False
    rivals = [m for m in members if m.rank == newcomer.rank and m.status.phase != facts.STARTING]
    if not rivals:
        return newcomer.rank < members[0].identity.world_size or not has_formed(members)
    # A second claim to a rank is a fault of this job only while the job is still forming. After
    # that, it is another job on the same port, which must not disturb this one.
    return (
        len(alive) == len(members)
        and not has_formed(members)
        and not any(rival.status.rendezvous and rival.status.rendezvous.failure for rival in rivals)
    )


def has_formed(members: list[view.Rank]) -> bool:
    if any(call.state == view.DONE for member in members for call in member.calls):
        return True
    set_up = {m.rank for m in members if m.status.phase not in (facts.STARTING, facts.SETUP)}
    return len(set_up) >= members[0].identity.world_size
