"""Opens and closes this process's record."""

from __future__ import annotations

import os

from ddpguard._capture import launch, signals
from ddpguard._capture.guard import guard
from ddpguard._capture.recorder import Recorder
from ddpguard._capture.watcher import Watcher
from ddpguard._record import facts, folders, layout, processes, registry, supervision
from ddpguard._record.writer import RecordWriter


def _lineage(supervisor: supervision.Supervisor | None) -> list[str]:
    owners = [supervisor.process if supervisor else processes.current()]
    if supervisor is None and "TORCHELASTIC_RUN_ID" in os.environ:
        agent = processes.identify(os.getppid())
        owners += [agent] if agent else []
    return [f"{processes.namespace('pid')}-{owner.pid}-{owner.started}" for owner in owners]


def _create(identity: facts.Identity, key: str, folder: str | None, root: str) -> Recorder:
    supervisor = supervision.current()
    process = supervisor.process if supervisor else None
    request = registry.Request(key, identity, _lineage(supervisor), folder, root, process)
    with registry.join(request) as attempt:
        writer = RecordWriter(attempt, identity)
        recorder = guard.recorder = Recorder(writer, identity, attempt)
        guard.post_status()
        writer.post(layout.SECTIONS_BOARD, guard.sections)
        guard.watcher = Watcher(recorder)
        guard.watcher.beat()
        writer.reveal()
    if supervisor:
        supervision.announce(supervisor, attempt)
    return recorder


def open_record(rendezvous: facts.Rendezvous | None = None) -> Recorder:
    """A record from before set-up, or from a try that failed, is kept if it fits."""
    identity, folder = launch.identity(rendezvous), guard.status.settings.dir
    key = f"{launch.job_key(rendezvous)} {folder}"
    recorder = guard.recorder
    if recorder is not None:
        place = (recorder.key, recorder.identity.rank, recorder.identity.world_size)
        is_unused = guard.status.phase in (facts.STARTING, facts.SETUP)
        if rendezvous is None or (is_unused and place == (key, identity.rank, identity.world_size)):
            return recorder
        close_record()
    supervisor = supervision.current()
    recorder = _create(
        identity, key, folder, supervisor.root if supervisor else folders.default_root()
    )
    recorder.key, os.environ[launch.TAKEN] = key, str(identity.rank)
    signals.trace_into(recorder.writer.stem)
    assert guard.watcher is not None
    guard.watcher.start()
    return recorder


def close_record() -> None:
    recorder, watcher, status = guard.recorder, guard.watcher, guard.status
    if recorder is None or watcher is None:
        return
    watcher.stop()
    status.phase = facts.CLOSED
    guard.post_status()
    guard.recorder = guard.watcher = guard.verdict = guard.error = guard.suspicion = None
    recorder.close()
    change = status.devices.late_change
    if change is not None:
        status.devices.late_change = facts.LateChange(**{**vars(change), "told": True})
    guard.status = facts.Status(
        settings=status.settings, devices=status.devices, unchecked=status.unchecked
    )
