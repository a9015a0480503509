"""Runs the rules for silent failures, those that explain others first."""

from __future__ import annotations

from typing import Iterator

from ddpguard._diagnose.silent import crossings, data, divergence, non_finite, stragglers
from ddpguard._diagnose.verdict import Verdict, as_warning
from ddpguard._record.view import Job

RULES = {
    rule.__name__: rule.findings for rule in (non_finite, divergence, data, crossings, stragglers)
}


def disproved(job: Job, finding: object) -> str:
    return ""


def warnings(job: Job) -> Iterator[Verdict]:
    """One for each code: a large job has the same fault in each of its groups."""
    said = set()
    for rule in (non_finite, divergence, data, crossings, stragglers):
        for finding in rule.findings(job):
            if finding.code not in said:
                said.add(finding.code)
                yield as_warning(finding)
