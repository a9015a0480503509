"""`ddpguard report`: what a run folder shows, without torch."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time

from ddpguard._diagnose import engine, words
from ddpguard._errors import RunFolderError
from ddpguard._finding import ERROR, Finding
from ddpguard._present import report as present
from ddpguard._present.text import wants_colour
from ddpguard._record import deaths, events, folders, layout, processes, view
from ddpguard._record.reader import RecordReader, record_stems


def _read_rank(stem: str, ends: dict[int, events.Event]) -> view.Rank:
    with contextlib.closing(RecordReader(stem)) as reader:
        identity = reader.identity
        is_local = identity.host == socket.gethostname() and identity.process.pid not in ends
        is_alive = is_local and processes.is_alive(identity.process)
        rank = reader.read(time.monotonic() if is_alive else None, layout.SLOTS)
    if not is_alive:
        # Paths in a record are the writer's word, so no source is read through them.
        deaths.mark_gone(rank, stem, ends.get(identity.process.pid), with_source=False)
    elif processes.is_stopped(identity.process):
        rank.process = view.STOPPED
    return rank


def _read_attempt(attempt: str, notes: list[str]) -> tuple[view.Job, list[Finding]]:
    history = events.EventReader(attempt).new_events()
    ends = {event.pid: event for event in history if event.kind == events.ENDED}
    try:
        stems = record_stems(attempt)
    except OSError as error:
        raise RunFolderError(f"cannot read {attempt}: {error.strerror}") from None
    ranks = []
    for stem in stems:
        try:
            ranks.append(_read_rank(stem, ends))
        except RunFolderError as error:
            notes.append(str(error))
    job = view.job_of(ranks, any(event.kind == events.INTERRUPTED for event in history))
    notes += [event.message for event in history if event.kind in (events.NOTE, events.RECOVERED)]
    notes += [f"the guard was off on rank {r.rank}: {r.status.off}" for r in ranks if r.status.off]
    findings = [e.finding for e in history if e.kind == events.FINDING and e.finding is not None]
    # A live verdict had the stacks of living processes to go by, and none of its own effects.
    if not any(finding.severity == ERROR for finding in findings):
        said = {finding.code for finding in findings}
        verdicts = engine.diagnose(job)
        findings += [
            v.finding for v in verdicts if v.ripe and (v.is_error or v.finding.code not in said)
        ]
    return job, findings


def build(path: str | None) -> present.Report:
    folder = folders.find_run(path or os.environ.get("DDPGUARD_DIR") or None)
    report = present.Report(folder)
    summaries: dict[int, present.RankSummary] = {}
    findings = []
    for attempt in folders.attempts_of_latest_run(folder):
        job, found = _read_attempt(attempt, report.notes)
        findings += found
        for rank in job.ranks:
            earlier = summaries[rank.rank].collectives if rank.rank in summaries else 0
            summaries[rank.rank] = present.summarise(rank, earlier)
    if not summaries and not findings:
        if report.notes:
            raise RunFolderError(report.notes[0])
        report.notes.append("no process of this run is on record as setting up a process group")
    alike = words.grouped(findings, lambda f: (f.code, tuple(f.culprit_ranks), f.severity))
    failed = {key[:2] for key in alike if key[2] == ERROR}
    kept = [same[0] for key, same in alike.items() if key[2] == ERROR or key[:2] not in failed]
    report.findings = sorted(kept, key=lambda finding: finding.severity != ERROR)
    report.ranks = [summary for _, summary in sorted(summaries.items())]
    return report


def main(path: str | None, as_json: bool) -> int:
    report = build(path)
    print(present.as_json(report) if as_json else present.as_text(report, wants_colour(sys.stdout)))
    return 0
