"""Reads the state of a run that may still be going. It sends no signal and writes nothing."""

from __future__ import annotations

from dataclasses import dataclass

from ddpguard._linux import processes
from ddpguard._model import view
from ddpguard._model.codes import LATENESS_CODES
from ddpguard._model.finding import ERROR, Finding
from ddpguard._model.ranks import name_ranks
from ddpguard._record import events, folders
from ddpguard._report.build import attempts, pictures, run, stacks
from ddpguard._report.build.attempts import Attempt
from ddpguard._report.build.scene import Scene
from ddpguard._report.render.picture import Overview

_MOST_STACKS = 16


@dataclass
class LiveStatus:
    overview: Overview
    is_over: bool


def take(run_folders: list[str], most_rows: int, with_stacks: bool) -> LiveStatus:
    notes: list[str] = []
    whole = attempts.read(list(map(folders.attempts_of_latest_run, run_folders)), notes, True)
    attempt = run.latest(whole)
    findings = _standing(attempt)
    scene = Scene(attempt.job(), findings, attempt.description.folder)
    is_running = any(rank.process != view.GONE for part in whole for rank in part.ranks)
    is_over = not is_running and not _may_start_again(attempt)
    notes += [] if attempt.ranks else [run.NO_RANKS]
    overview = pictures.overview(scene, ", ".join(run_folders), findings, notes, most_rows)
    state = "running" if is_running else "ended" if is_over else "no rank is running"
    overview.facts = [state, *overview.facts, *([f"attempt {len(whole)}"] if whole[1:] else [])]
    if with_stacks:
        overview.stacks = stacks.merged(scene, _MOST_STACKS)
    return LiveStatus(overview, is_over)


def _standing(attempt: Attempt) -> list[Finding]:
    """Return the findings without those that were withdrawn, or that the job recovered from."""
    standing: list[Finding] = []
    for event in attempt.history:
        late = [f for f in standing if f.severity != ERROR and f.code in LATENESS_CODES]
        if event.kind == events.FINDING and event.finding is not None:
            standing.append(event.finding)
        elif event.kind in (events.RECOVERED, events.WITHDRAWN) and event.finding is not None:
            standing = [finding for finding in standing if finding != event.finding]
        elif event.kind == events.RECOVERED and late:
            standing.remove(next((f for f in late if _is_about(event, f)), late[0]))
    return run.distinct(standing)


def _is_about(recovery: events.Event, warning: Finding) -> bool:
    """Return whether an old stored event, which has no finding, names the warning's ranks."""
    return recovery.message.startswith(f"{name_ranks(warning.culprit_ranks)} ")


def _may_start_again(attempt: Attempt) -> bool:
    """Return whether `ddpguard run` is still alive, as it is between two attempts."""
    is_local, supervisor = attempt.description.is_local, attempt.description.supervisor
    return is_local and supervisor is not None and processes.is_alive(supervisor)
