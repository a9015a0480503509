"""Compares between ranks the sets of names that adapters report, such as loss keys."""

from __future__ import annotations

from typing import Iterator

from ddpguard._diagnose import wording
from ddpguard._diagnose.verdict import Verdict, as_warning, new_finding
from ddpguard._model import view
from ddpguard._model.facts import NameSet
from ddpguard._model.finding import Finding
from ddpguard._model.ranks import name_ranks
from ddpguard._model.view import Job, Rank

_EXPLAINED = ("collective-mismatch", "uneven-steps", "unused-parameters", "deadlock")


def _as_of(rank: Rank, topic: str, step: int) -> NameSet | None:
    known = (r for r in reversed(rank.status.rosters) if r.topic == topic and r.step <= step)
    return next(known, None)


def _differences(topic: str, names: dict[int, tuple[str, ...]]) -> tuple[list[str], list[int]]:
    """Return sentences about the names that some ranks lack, and the ranks in the minority."""
    by_names = wording.grouped(names, lambda number: names[number])
    sentences, odd = [], set()
    for name in sorted({name for listed in by_names for name in listed}):
        having = [n for listed, ranks in by_names.items() if name in listed for n in ranks]
        lacking = [n for listed, ranks in by_names.items() if name not in listed for n in ranks]
        if lacking:
            sentences.append(
                f"the {topic} {name!r} is on {name_ranks(having)} but not on {name_ranks(lacking)}"
            )
            odd.update(having if len(having) < len(lacking) else lacking)
    return sentences[:5], sorted(odd)


def explain(job: Job, finding: Finding) -> None:
    """Add to `finding` the differences as they stood at the last step that all ranks have begun."""
    ranks = list(job.by_rank.values())
    latest = {name_set.topic: name_set for rank in ranks for name_set in rank.status.rosters}
    if finding.code not in _EXPLAINED:
        return
    step = min(rank.status.unused.step if rank.status.unused else rank.step for rank in ranks)
    for topic, name_set in latest.items():
        known = {rank.rank: _as_of(rank, topic, step) for rank in ranks}
        names = {n: r.names if r else () for n, r in known.items() if r or not name_set.warns}
        sentences, _ = _differences(topic, names)
        finding.evidence[:0] = sentences
        if (
            sentences
            and name_set.fix not in finding.fix
            and (name_set.warns or finding.code != "uneven-steps")
        ):
            finding.fix = f"{name_set.fix}; otherwise: {finding.fix}"


def warnings(job: Job) -> Iterator[Verdict]:
    ranks = list(job.by_rank.values())
    changes = {(r.step, r.topic): r for rank in ranks for r in rank.status.rosters if r.warns}
    for (step, topic), name_set in sorted(changes.items())[:16]:
        past = (
            rank
            for rank in ranks
            if rank.step > step or (rank.process == view.GONE and rank.step == step)
        )
        names = {rank.rank: known.names for rank in past if (known := _as_of(rank, topic, step))}
        sentences, odd = _differences(topic, names)
        if sentences and len(names) == len(ranks):
            summary = f"at step {step}, {sentences[0]}"
            note = "a framework that averages each value with a call of its own would hang here"
            yield as_warning(
                new_finding(
                    "loss-keys-differ", summary, odd, [], [*sentences[1:], note], name_set.fix
                )
            )
            return
