"""Runs the rules in the order of causes, so that one fault gives one verdict."""

from __future__ import annotations

from typing import Iterator

from ddpguard._diagnose import (
    deadlock,
    departures,
    devices,
    endings,
    groups,
    hosts,
    losses,
    mismatch,
    models,
    rendezvous,
    rosters,
    stalls,
)
from ddpguard._diagnose.silent import claims
from ddpguard._diagnose.silent import rules as silent
from ddpguard._diagnose.verdict import Verdict
from ddpguard._diagnose.waits import Waits
from ddpguard._finding import ERROR, LATENESS_CODES
from ddpguard._record.view import Job


def _faults(job: Job) -> Iterator[Verdict]:
    """Lazily: a later rule may take the effects of an earlier fault for a cause."""
    waits = Waits(job)
    is_interrupted = endings.is_interrupted(job) and not losses.has_stranded_ranks(waits)
    yield from rendezvous.errors(waits)
    yield from devices.errors(waits)
    yield from claims.verdicts(job)
    yield from models.verdicts(job)
    yield from groups.verdicts(job)
    if not is_interrupted:
        yield from mismatch.verdicts(job)
        yield from mismatch.lost_verdicts(job)
        yield from rendezvous.timed_out(job)
        yield from losses.primary(waits)
        yield from departures.verdicts(waits)
        yield from hosts.errors(waits)
        yield from stalls.timed_out(waits)
        yield from losses.leftover(waits)
        yield from deadlock.verdicts(waits)
        yield from rendezvous.lateness(job)
        yield from hosts.lateness(waits) if job.silent else stalls.verdicts(waits)


def diagnose(job: Job) -> list[Verdict]:
    """At most one error, first; then the warnings."""
    if not job.by_rank:
        return []
    settings = job.settings
    found = []
    for verdict in _faults(job):
        found.append(verdict)
        if verdict.is_error:  # also an ignored one, whose effects are not faults of their own
            break
    is_failing = bool(found) and found[-1].is_error
    if is_failing:
        rosters.explain(job, found[-1].finding)
    else:
        found += [*rosters.warnings(job), *silent.warnings(job)]
    found += [
        *devices.warnings(job),
        *groups.timeout_warnings(job),
        *rendezvous.version_warnings(job),
    ]
    for verdict in found:
        hosts.name_hosts(job, verdict.finding)
    found = [verdict for verdict in found if verdict.finding.code not in settings.ignore]
    for verdict in found:
        if (
            settings.strict
            and not is_failing
            and not verdict.passing
            and verdict.finding.code not in LATENESS_CODES
        ):
            verdict.finding.severity, is_failing = ERROR, True
    errors = [verdict for verdict in found if verdict.is_error]
    codes = {verdict.finding.code for verdict in errors}
    return errors + [v for v in found if not v.is_error and v.finding.code not in codes]
