"""Finds hosts that have stopped reporting. Only a timeout or a failure makes that an error."""

from __future__ import annotations

from typing import Iterator

from ddpguard._diagnose import wording
from ddpguard._diagnose.analysis import endings, recovery
from ddpguard._diagnose.analysis.limits import Limits
from ddpguard._diagnose.analysis.waits import Wait, Waits
from ddpguard._diagnose.rules import stalls, whereabouts
from ddpguard._diagnose.verdict import Verdict, new_finding
from ddpguard._model import host_names, view
from ddpguard._model.finding import Finding
from ddpguard._model.ranks import name_ranks
from ddpguard._model.view import Job

_WARN_AFTER = 10.0  # unlike a slow rank, a host has no good reason to be silent
_MOST_HOSTS = 4


def errors(waits: Waits) -> Iterator[Verdict]:
    job = waits.job
    failed = [rank for rank in job.by_rank.values() if endings.has_failed(rank)]
    hurt = [w for w in [*waits.failed, *waits.all] if w.rank in failed and w.collective.unknown]
    was_told_to_stop = all(endings.signal_of(w.rank) in endings.STOP_SIGNALS for w in hurt)
    if (
        job.silent
        and hurt
        and not (was_told_to_stop and all(w.call.state != view.FAILED for w in hurt))
    ):
        finding = _finding(job, hurt)
        finding.evidence.append(
            f"calls to it then failed on {name_ranks(w.rank.rank for w in hurt)}"
        )
        yield Verdict(finding, stops=recovery.is_stuck(waits, failed))


def lateness(waits: Waits) -> Iterator[Verdict]:
    """Yield a verdict on a silent host only if calls wait for it; until then it harms nobody."""
    job = waits.job
    waiters = [w for w in waits.all if w.collective.unknown and w.rank.process == view.RUNNING]
    own = [verdict for verdict in stalls.verdicts(waits) if verdict.finding.culprit_ranks]
    if own or not waiters:
        yield from own
        return
    seconds = min(max(wait.seconds for wait in waiters), max(host.seconds for host in job.silent))
    timeouts = [wait.call.channel.timeout for wait in waiters if wait.call.channel.timeout]
    limits = Limits(job, (wait.rank for wait in waiters), seconds, min(timeouts, default=None))
    if limits.is_due or (seconds >= _WARN_AFTER and not limits.sections):
        yield limits.judge(_finding(job, waiters))


def _finding(job: Job, waiters: list[Wait]) -> Finding:
    silent = [rank for host in job.silent for rank in host.ranks]
    names = list(dict.fromkeys(rank.identity.host for rank in silent))
    seconds = wording.duration(max(host.seconds for host in job.silent))
    who = "heard from the other hosts"
    if silent:
        hosts, numbers = wording.listed(names, _MOST_HOSTS), name_ranks(wording.numbers(silent))
        who = host_names.UNHEARD.format(hosts=hosts, ranks=numbers)
    known = wording.grouped(silent, whereabouts.where)
    problem = next((host.problem for host in job.silent if host.problem), "")
    return new_finding(
        "node-unreachable",
        f"nothing has been {who} for {seconds}",
        wording.numbers(silent),
        wording.locate_calls((wait.rank, wait.call) for wait in waiters),
        [
            *(
                f"last known of {name_ranks(wording.numbers(ranks))}: {text}"
                for text, ranks in list(known.items())[:3]
            ),
            problem and f"{problem}; either its host is down, or this one is cut off",
        ],
        "check that host and its network; its own output and run folder may name a cause",
        proven=False,
    )


def name_hosts(job: Job, finding: Finding) -> None:
    if not finding.culprit_ranks or len({rank.identity.host for rank in job.ranks}) < 2:
        return
    culprits = [job.by_rank[n] for n in finding.culprit_ranks if n in job.by_rank]
    by_host = wording.grouped(culprits, lambda rank: rank.identity.host)
    parts = [
        host_names.LISTED.format(ranks=name_ranks(wording.numbers(ranks)), host=host)
        for host, ranks in by_host.items()
    ]
    finding.evidence += [host_names.LIST + wording.listed(parts, _MOST_HOSTS)] if parts else []
