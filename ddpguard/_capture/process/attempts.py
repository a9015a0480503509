"""Opens and closes this process's record."""

from __future__ import annotations

import os

from ddpguard._capture.core.recorder import Recorder
from ddpguard._capture.core.state import guard
from ddpguard._capture.heartbeat import Heartbeat
from ddpguard._capture.process import launcher, signals
from ddpguard._linux import processes
from ddpguard._model import facts
from ddpguard._record import folders, layout, registry, supervision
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
        guard.publish_status()
        writer.publish(layout.SECTIONS_AREA, guard.sections)
        guard.heartbeat = Heartbeat(recorder)
        guard.heartbeat.beat()
        writer.reveal()
    if supervisor:
        supervision.announce(supervisor, attempt)
    return recorder


def open_record(rendezvous: facts.Rendezvous | None = None) -> Recorder:
    """A record from before set-up, or from a try that failed, is kept if it fits."""
    identity, folder = launcher.identity(rendezvous), guard.status.settings.dir
    key = f"{launcher.job_key(rendezvous)} {folder}"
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
    recorder.key, os.environ[launcher.TAKEN] = key, str(identity.rank)
    signals.trace_into(recorder.writer.prefix)
    assert guard.heartbeat is not None
    guard.heartbeat.start()
    return recorder


def close_record() -> None:
    recorder, heartbeat, status = guard.recorder, guard.heartbeat, guard.status
    if recorder is None or heartbeat is None:
        return
    heartbeat.stop()
    status.phase = facts.CLOSED
    guard.publish_status()
    guard.recorder = guard.heartbeat = guard.verdict = guard.error = guard.suspicion = None
    recorder.close()
    change = status.devices.late_change
    if change is not None:
        status.devices.late_change = facts.LateChange(**{**vars(change), "told": True})
    guard.status = facts.Status(
        settings=status.settings, devices=status.devices, unchecked=status.unchecked
    )
