"""Collects the host names that a run mentions, so that they can be anonymised."""

from __future__ import annotations

import socket
from typing import Iterator

from ddpguard._model import host_names
from ddpguard._report.build.run import Run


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
            yield from host_names.find(text)
    yield socket.gethostname()
