"""Values that the script said must be the same on all ranks, and that are not."""

from __future__ import annotations

from typing import Iterator, Mapping

from ddpguard._diagnose import wording
from ddpguard._diagnose.rules.silent import replicas
from ddpguard._diagnose.verdict import Verdict, new_finding
from ddpguard._model.finding import Finding
from ddpguard._model.majority import minority
from ddpguard._model.secrets import mask, mask_value
from ddpguard._model.training import AssertedValue
from ddpguard._model.view import Job

_MOST_LEAVES = 5
_OTHERS_CLAIM_WITHIN = 2  # steps


def verdicts(job: Job) -> Iterator[Verdict]:
    made = ((rank, claim) for rank in job.by_rank.values() for claim in rank.training.claims)
    table = wording.grouped(made, lambda entry: (entry[1].number, entry[1].key))
    for _, entries in sorted(table.items(), key=lambda item: item[0][0]):
        claims = {rank.rank: claim for rank, claim in entries}
        if len({(claim.digest, claim.history) for claim in claims.values()}) < 2:
            continue
        known, step = [rank for rank, _ in entries], entries[0][1].step
        is_whole = replicas.are_all_known(job, range(known[0].identity.world_size), known)
        # Ranks that have gone on without this call are not going to make it.
        rest = (rank for rank in job.by_rank.values() if rank.rank not in claims)
        have_passed = all(rank.step > step + _OTHERS_CLAIM_WITHIN for rank in rest)
        if is_whole or (have_passed and len(job.by_rank) == known[0].identity.world_size):
            yield Verdict(_finding(claims))
            return


def _values(path: str, texts: Mapping[int, str]) -> str:
    """Say which ranks have which value. An old record may hold values that were never masked."""
    return replicas.describe(texts, lambda text: mask_value(path, text))


def _leaves(claims: Mapping[int, AssertedValue]) -> list[str]:
    parsed = {
        text: dict(line.partition("\t")[::2] for line in text.splitlines())
        for text in {claim.leaves: None for claim in claims.values()}
    }
    if "" in parsed:
        return []
    paths = dict.fromkeys(path for leaves in parsed.values() for path in leaves)
    differing = [path for path in paths if len({each.get(path) for each in parsed.values()}) > 1]
    name, lines = next(iter(claims.values())).name, []
    for path in differing[:_MOST_LEAVES]:
        texts = {n: parsed[claim.leaves].get(path, "missing") for n, claim in claims.items()}
        lines.append(f"{mask(name + path)} is {_values(name + path, texts)}")
    return lines


def _finding(claims: Mapping[int, AssertedValue]) -> Finding:
    first = next(iter(claims.values()))
    sides = replicas.sides_by({n: claim.digest for n, claim in claims.items()})
    when = f" at step {first.step}" if first.step else ""
    evidence = _leaves(claims)
    texts = {n: claim.text for n, claim in claims.items()}
    how = evidence.pop(0) if evidence else _values(first.name, texts)
    summary = f"`{mask(first.name)}` differs between ranks{when}: {how}"
    if len({claim.history for claim in claims.values()}) > 1:
        evidence.append(f"this is call {first.number}; it also differed in one no longer on record")
    if len(sides) == 1:
        sides = replicas.sides_by({n: claim.history for n, claim in claims.items()})
        summary = (
            f"`{mask(first.name)}` differed between ranks in an earlier call, and is equal{when}"
        )
    return new_finding(
        "values-differ",
        summary,
        minority(sides),
        wording.locate_all((n, claim.site, "") for n, claim in claims.items()),
        evidence,
        "compute it from what all ranks share, or compute it on one and broadcast it",
    )
