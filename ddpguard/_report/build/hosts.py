"""Collects the host names that a run mentions, so that they can be anonymised."""

from __future__ import annotations

import re
import socket
from typing import Iterator

from ddpguard._report.build.run import Run

_NAME = r"[\w.-]*\w"
# A stored finding has no field for hosts, and may name some that have no record here.
_IN_A_VERDICT = [
    re.compile(rf"heard from ({_NAME}(?:, {_NAME})*)(?: and \d+ more)? \(rank"),
    re.compile(rf"\bprocess \d+ on ({_NAME})"),
    re.compile(rf"\bhost ({_NAME})  local rank"),
]
_IN_A_LIST = re.compile(rf" on ({_NAME})")


def names(run: Run) -> list[str]:
    """Return each host name once, beginning with the ranks' own hosts in rank order."""
    return list(dict.fromkeys(filter(None, _names(run))))


def _names(run: Run) -> Iterator[str]:
    ranks = [rank for attempt in run.attempts for rank in attempt.job().ranks]
    yield from (rank.identity.host for rank in ranks)
    yield from (attempt.description.host for attempt in run.attempts)
    for rank in ranks:
        yield from (rank.identity.environ.get(name, "") for name in ("MASTER_ADDR", "NCCL_HOSTID"))
        yield rank.status.rendezvous.values.get("host", "") if rank.status.rendezvous else ""
    for finding in run.report.findings:
        for text in (finding.summary, *finding.evidence):
            for pattern in [_IN_A_LIST] if text.startswith("hosts: ") else _IN_A_VERDICT:
                yield from (name for found in pattern.findall(text) for name in found.split(", "))
    yield socket.gethostname()
