"""`ddpguard report`: what a run folder shows, without torch."""

from __future__ import annotations

import collections
import contextlib
import os
import socket
import sys
import time
from dataclasses import dataclass
from typing import Sequence

from ddpguard._diagnose import engine, words
from ddpguard._errors import RunFolderError
from ddpguard._finding import ERROR, LATENESS_CODES, PROVEN, Finding
from ddpguard._present import report as present
from ddpguard._present.text import wants_colour
from ddpguard._record import clocks, deaths, events, folders, layout, processes, view
from ddpguard._record.reader import RecordReader, record_stems

_UNREACHABLE = "node-unreachable"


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


@dataclass
class _Attempt:
    """One host's folder, or those of all the hosts together."""

    ranks: list[view.Rank]
    history: list[events.Event]

    @property
    def job(self) -> str:
        return next((event.job for event in self.history if event.job), "")


def _read_attempt(attempt: str, notes: list[str]) -> _Attempt:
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
    return _Attempt(ranks, history)


def _align(ranks: list[view.Rank], reference: list[view.Rank]) -> None:
    """By a call that both hosts completed, since their clocks have nothing in common."""
    ours, theirs = (
        {(c.channel.key, c.position): c.at for r in side for c in r.calls if c.state == view.DONE}
        for side in (ranks, reference)
    )
    offsets = sorted(theirs[call] - ours[call] for call in ours.keys() & theirs.keys())
    fallback = max(r.heartbeat for r in reference) - max(r.heartbeat for r in ranks)
    for rank in ranks:
        clocks.move(rank, offsets[len(offsets) // 2] if offsets else fallback)


def _merge(runs: list[list[_Attempt]]) -> list[_Attempt]:
    """Hosts that never got in touch have no name in common; then their last attempts are paired."""
    merged: dict[object, _Attempt] = {}
    names = collections.Counter(attempt.job for run in runs for attempt in run)
    for run in runs:
        for attempt in run:
            is_paired = (
                len(runs) > 1
                and attempt is run[-1]
                and not all(last[-1].job and names[last[-1].job] > 1 for last in runs)
            )
            whole = merged.setdefault("last" if is_paired else attempt.job or id(attempt), attempt)
            if whole is not attempt and not set(words.numbers(whole.ranks)) & set(
                words.numbers(attempt.ranks)
            ):
                if whole.ranks and attempt.ranks:
                    _align(attempt.ranks, whole.ranks)
                whole.ranks += attempt.ranks
                whole.history += attempt.history
            elif whole is not attempt:
                merged[id(attempt)] = attempt
    return list(merged.values())


def _findings(attempt: _Attempt) -> list[Finding]:
    findings = [e.finding for e in attempt.history if e.kind == events.FINDING and e.finding]
    causes = [f for f in findings if f.severity == ERROR and f.code != _UNREACHABLE]
    # A live verdict had the stacks of living processes to go by, and none of its own effects.
    if not causes:
        is_interrupted = any(event.kind == events.INTERRUPTED for event in attempt.history)
        job, said = view.job_of(attempt.ranks, is_interrupted), {f.code for f in findings}
        was_cut_off = any(finding.severity == ERROR for finding in findings)
        for verdict in engine.diagnose(job):
            finding = verdict.finding
            is_cause = (
                verdict.is_error
                and finding.confidence == PROVEN
                and finding.code not in LATENESS_CODES
            )
            is_effect = was_cut_off and (not is_cause or "SIGTERM" in finding.summary)
            if verdict.ripe and not is_effect and (verdict.is_error or finding.code not in said):
                findings.append(finding)
                causes += [finding] if verdict.is_error else []
    return [finding for finding in findings if not (causes and finding.code == _UNREACHABLE)]


def build(paths: Sequence[str] = ()) -> present.Report:
    named: Sequence[str | None] = paths or [os.environ.get("DDPGUARD_DIR") or None]
    found = [run for path in named for run in folders.find_runs(path)]
    found = list({os.path.realpath(folder): folder for folder in found}.values())
    report = present.Report(", ".join(found))
    runs = [
        [_read_attempt(a, report.notes) for a in folders.attempts_of_latest_run(run)]
        for run in found
    ]
    summaries: dict[int, present.RankSummary] = {}
    findings = []
    if report.notes and not any(attempt.ranks for run in runs for attempt in run):
        raise RunFolderError(report.notes[0])
    for attempt in _merge(runs):
        findings += _findings(attempt)
        said = (e.message for e in attempt.history if e.kind in (events.NOTE, events.RECOVERED))
        report.notes += dict.fromkeys(said)
        for rank in attempt.ranks:
            earlier = summaries[rank.rank].collectives if rank.rank in summaries else 0
            summaries[rank.rank] = present.summarise(rank, earlier)
            if rank.status.off:
                report.notes.append(f"the guard was off on rank {rank.rank}: {rank.status.off}")
    if not summaries:
        report.notes.append("no process of this run is on record as setting up a process group")
    alike = words.grouped(findings, lambda f: (f.code, tuple(f.culprit_ranks), f.severity))
    failed = {key[:2] for key in alike if key[2] == ERROR}
    kept = [same[0] for key, same in alike.items() if key[2] == ERROR or key[:2] not in failed]
    report.findings = sorted(kept, key=lambda finding: finding.severity != ERROR)
    report.ranks = [summary for _, summary in sorted(summaries.items())]
    return report


def main(paths: Sequence[str], as_json: bool) -> int:
    report = build(paths)
    print(present.as_json(report) if as_json else present.as_text(report, wants_colour(sys.stdout)))
    return 0
