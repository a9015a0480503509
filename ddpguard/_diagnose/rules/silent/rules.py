"""Lists the rules for silent failures, those that explain others first."""

from __future__ import annotations

from typing import Callable, Iterator

from ddpguard._diagnose.rules.silent import crossings, data, divergence, non_finite, stragglers
from ddpguard._model.finding import Finding
from ddpguard._model.view import Job

# By their names in the report. `as_warning` has yet to be applied to what they yield.
RULES: dict[str, Callable[[Job], Iterator[Finding]]] = {
    "the check for non-finite weights": non_finite.findings,
    "the check for diverged replicas": divergence.findings,
    "the check of batches and samplers": data.findings,
    "the check for crossed collectives": crossings.findings,
    "the check for stragglers": stragglers.findings,
}


def disproved(job: Job, finding: Finding) -> str:
    """Return why an earlier warning was untrue, if the records now show that, or else "".

    The other codes state what has happened, which nothing later can undo.
    """
    return divergence.disproof(job, finding) if finding.code == "replicas-diverged" else ""
