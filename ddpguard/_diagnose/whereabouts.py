"""Where each rank was when the job was ended from outside."""

from __future__ import annotations

from ddpguard._diagnose import endings, losses, words
from ddpguard._ranks import name_ranks
from ddpguard._record import view
from ddpguard._record.view import Job, Rank


def where(rank: Rank) -> str:
    unfinished = [c for c in rank.calls if c.state in (view.BLOCKED, view.QUEUED, view.FAILED)]
    step = f", step {rank.step}" if rank.step else ""
    if unfinished:
        return (
            f"waiting in {words.name_of(unfinished[0])} at {words.place(unfinished[0].site)}{step}"
        )
    raised, ending = endings.fatal_exception(rank), rank.status.exit
    if raised is None and ending is not None and not ending.on_signal:
        return "finished"
    site = raised.site if raised else ending.site if ending else losses.last_seen(rank)[0]
    return f"at {words.place(site)}{step}"


def describe(job: Job) -> list[str]:
    alike = words.grouped(job.by_rank.values(), where)
    lines = [f"  {name_ranks(words.numbers(ranks))}: {text}" for text, ranks in alike.items()]
    return [
        "the job was ended from outside, and no rank is to blame; the ranks were here:",
        *lines[:12],
    ]
