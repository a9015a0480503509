"""Finds values that differ between ranks, though the script asserted that they are the same."""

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
_OTHERS_ASSERT_WITHIN = 2  # steps


def verdicts(job: Job) -> Iterator[Verdict]:
    made = ((rank, value) for rank in job.by_rank.values() for value in rank.training.claims)
    table = wording.grouped(made, lambda entry: (entry[1].number, entry[1].key))
    for _, entries in sorted(table.items(), key=lambda item: item[0][0]):
        values = {rank.rank: value for rank, value in entries}
        if len({(value.digest, value.history) for value in values.values()}) < 2:
            continue
        known, step = [rank for rank, _ in entries], entries[0][1].step
        is_whole = replicas.are_all_known(job, range(known[0].identity.world_size), known)
        # Ranks that have gone on without this call are not going to make it.
        rest = (rank for rank in job.by_rank.values() if rank.rank not in values)
        have_passed = all(rank.step > step + _OTHERS_ASSERT_WITHIN for rank in rest)
        if is_whole or (have_passed and len(job.by_rank) == known[0].identity.world_size):
            yield Verdict(_finding(values))
            return


def _describe(path: str, texts: Mapping[int, str]) -> str:
    """Say which ranks have which value. An old record may hold values that were never masked."""
    return replicas.describe(texts, lambda text: mask_value(path, text))


def _leaves(values: Mapping[int, AssertedValue]) -> list[str]:
    parsed = {
        text: dict(line.partition("\t")[::2] for line in text.splitlines())
        for text in {value.leaves: None for value in values.values()}
    }
    if "" in parsed:
        return []
    paths = dict.fromkeys(path for leaves in parsed.values() for path in leaves)
    differing = [path for path in paths if len({each.get(path) for each in parsed.values()}) > 1]
    name, lines = next(iter(values.values())).name, []
    for path in differing[:_MOST_LEAVES]:
        texts = {n: parsed[value.leaves].get(path, "missing") for n, value in values.items()}
        lines.append(f"{mask(name + path)} is {_describe(name + path, texts)}")
    return lines


def _finding(values: Mapping[int, AssertedValue]) -> Finding:
    first = next(iter(values.values()))
    sides = replicas.sides_by({n: value.digest for n, value in values.items()})
    name, when = mask(first.name), f" at step {first.step}" if first.step else ""
    evidence = _leaves(values)
    texts = {n: value.text for n, value in values.items()}
    how = evidence.pop(0) if evidence else _describe(first.name, texts)
    summary = f"`{name}` differs between ranks{when}: {how}"
    if len({value.history for value in values.values()}) > 1:
        evidence.append(f"this is call {first.number}; it also differed in one no longer on record")
    if len(sides) == 1:
        sides = replicas.sides_by({n: value.history for n, value in values.items()})
        summary = f"`{name}` differed between ranks in an earlier call, and is equal{when}"
    return new_finding(
        "values-differ",
        summary,
        minority(sides),
        wording.locate_all((n, value.site, "") for n, value in values.items()),
        evidence,
        "compute it from what all ranks share, or compute it on one and broadcast it",
    )
