"""Builds findings, and pairs each with what the monitor needs to know to act on it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Sequence

from ddpguard._model.codes import CODES
from ddpguard._model.finding import ERROR, LIKELY, PROVEN, WARNING, Finding, Location, Stack
from ddpguard._model.view import Call, Rank

GRACE_PERIOD = 1.0  # how long a disagreement waits for the ranks that have not taken a side


@dataclass
class Verdict:
    finding: Finding
    is_final: bool = True  # False: the next moment may bring more evidence
    stops: bool = True  # of an error: the job will not end by itself
    is_transient: bool = False  # of a warning: the job may recover from it
    is_suspicion: bool = False  # of such a warning: it becomes an error if the job does not
    # What an error is about. From how these fare, `recovery` tells whether the job is lost.
    calls: Sequence[tuple[Rank, Call]] = ()
    lost: Sequence[Rank] = ()  # ranks that raised, died or left
    setting_up: Sequence[Rank] = ()

    @property
    def is_error(self) -> bool:
        return self.finding.severity == ERROR


def new_finding(
    code: str,
    summary: str,
    culprits: Iterable[int],
    locations: Sequence[Location],
    evidence: Iterable[str],
    fix: str,
    stacks: Sequence[Stack] = (),
    proven: bool = True,
) -> Finding:
    """Build a finding without its empty evidence. It is an error unless given to `as_warning`."""
    if code not in CODES:
        raise ValueError(f"{code!r} is not a code; add its page to ddpguard/_model/codes/")
    return Finding(
        code,
        ERROR,
        PROVEN if proven else LIKELY,
        summary,
        sorted(set(culprits)),
        list(locations),
        [line for line in evidence if line],
        fix,
        list(stacks),
    )


def as_warning(finding: Finding, is_transient: bool = False) -> Verdict:
    finding.severity, finding.confidence = WARNING, LIKELY
    return Verdict(finding, is_transient=is_transient)
