"""Replicas that get the same batches, and samplers that disagree or never reshuffle."""

from __future__ import annotations

from typing import Iterator, Sequence

from ddpguard._diagnose import words
from ddpguard._diagnose.silent import replicas
from ddpguard._diagnose.silent.replicas import Moment, Replicas
from ddpguard._diagnose.verdict import error
from ddpguard._finding import Finding
from ddpguard._ranks import name_ranks
from ddpguard._record.training import Epoch
from ddpguard._record.view import Job, Rank

_FEWEST_BATCHES, _FEWEST_AT_THE_END, _FEWEST_DISTINCT = 6, 3, 3
_SURELY_POSTED = 5000  # steps
_SAMPLER_FIXES = {
    "replica count": "leave num_replicas and rank to DistributedSampler, or pass the size of the "
    "data-parallel group and this rank's place in it",
    "rank": "pass each replica's own rank, not the local rank or a constant, as the default does; "
    "if each host has a data set of its own, ignore this code",
    "length": "build the same data set, in the same order, on every rank",
    "shuffle": "pass the same `shuffle` on every rank",
    "seed": "pass the same seed on every rank: the sampler shuffles alike, then takes its share",
    "epoch": "call sampler.set_epoch(epoch) on every rank, with the same value",
}


def _duplicates(group: Replicas) -> Finding | None:
    taken = {rank.rank: feed.batches for rank, feed in group.feeds()}
    moments = replicas.shared_moments(taken)
    # The latest may all fall on one batch of a short epoch; the first ones follow one another.
    return _alike_in(group, moments) or _alike_in(group, moments[-_FEWEST_BATCHES:])


def _alike_in(group: Replicas, moments: list[Moment]) -> Finding | None:
    if len(moments) < (_FEWEST_AT_THE_END if group.have_ended else _FEWEST_BATCHES):
        return None
    varying = {n: _varying([moment[n].parts for moment in moments]) for n in moments[0]}
    informative = {n: seen for n, seen in varying.items() if len(set(seen)) >= _FEWEST_DISTINCT}
    alike = [side for side in replicas.sides_by(informative) if len(side) > 1]
    if not alike:
        return None
    culprits = [number for side in alike for number in side]
    first, last = (moments[at][culprits[0]].step for at in (0, -1))
    who = "; ".join(map(name_ranks, alike[:4]))
    return error(
        "duplicate-data",
        f"{who} get the same batches: all {len(moments)} compared, from step {first} to {last}",
        culprits,
        words.locate(culprits, group.weights[0].site, "trains on them"),
        ["each repeats the others' work, so the real batch is smaller than you think"],
        "give the DataLoader a DistributedSampler; shard an IterableDataset by rank, and seed "
        "generated data by rank",
    )


def _varying(batches: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    """Without the inputs that never change, such as masks."""
    split = [batch.split() for batch in batches]
    constant = set(split[0]).intersection(*split[1:])
    return tuple(tuple(word for word in batch if word not in constant) for batch in split)


def _differences(epochs: dict[int, Epoch], size: int) -> dict[str, dict[int, object]]:
    counts = {epoch.replicas for epoch in epochs.values()}
    is_one_set = len({epoch.length for epoch in epochs.values()}) == 1
    if counts == {1} or (len(counts) == 1 and max(counts) < size and not is_one_set):
        return {}  # ranks or hosts have data sets of their own
    aspects: dict[str, dict[int, object]] = {
        "replica count": {n: epoch.replicas for n, epoch in epochs.items()},
        "length": {n: epoch.length for n, epoch in epochs.items()},
        "shuffle": {n: epoch.shuffle for n, epoch in epochs.items()},
    }
    orders = {epoch.seed + epoch.epoch for epoch in epochs.values() if epoch.shuffle}
    if len(orders) > 1:
        aspects["seed"] = {n: epoch.seed for n, epoch in epochs.items()}
        aspects["epoch"] = {n: epoch.epoch for n, epoch in epochs.items()}
    found = {name: values for name, values in aspects.items() if len(set(values.values())) > 1}
    if len({epoch.rank for epoch in epochs.values()}) < len(epochs):
        found["rank"] = {n: epoch.rank for n, epoch in epochs.items()}
    return found


def _mismatch(ranks: list[Rank], size: int) -> Finding | None:
    passes = ((rank.rank, epoch) for rank in ranks for epoch in rank.training.epochs)
    for entries in words.grouped(passes, lambda entry: (entry[1].number, entry[1].step)).values():
        epochs = dict(entries)
        differences = _differences(epochs, size) if len(epochs) == len(ranks) > 1 else {}
        if not differences:
            continue
        aspect, values = next(iter(differences.items()))
        sides = replicas.sides_by(values)
        shared = [number for side in sides if len(side) > 1 for number in side]
        described = [_describe(name, each) for name, each in differences.items()]
        return error(
            "sampler-mismatch",
            f"at step {entries[0][1].step}, the DistributedSampler's {described[0]}",
            shared if aspect == "rank" else replicas.minority(sides),
            words.locate_all((n, epoch.site, "reads from it") for n, epoch in entries),
            [
                *(f"its {text}" for text in described[1:]),
                "so the ranks' shares overlap, and some samples are never seen",
            ],
            _SAMPLER_FIXES[aspect],
        )
    return None


def _describe(aspect: str, values: dict[int, object]) -> str:
    parts = [f"{values[side[0]]} on {name_ranks(side)}" for side in replicas.sides_by(values)]
    return f"{aspect} is {words.listed(parts, 4)}"


def _sampler_groups(job: Job) -> Iterator[tuple[list[Rank], int]]:
    groups = replicas.find(job)
    yield from ((group.ranks, len(group.weights[0].members)) for group in groups)
    ranks = list(job.by_rank.values())
    if not any(rank.training.weights for rank in ranks):  # FSDP, or gradients averaged by hand
        size = ranks[0].identity.world_size
        is_whole = all(e.replicas == size for rank in ranks for e in rank.training.epochs)
        if is_whole and replicas.are_all_known(job, range(size), ranks):
            yield ranks, size


def _is_past(rank: Rank, epoch: Epoch) -> bool:
    has_posted = any(other.number >= epoch.number for other in rank.training.epochs)
    return has_posted or replicas.has_ended(rank) or rank.step > epoch.step + _SURELY_POSTED


def _stuck(job: Job) -> Finding | None:
    repeats = {r.rank: r.training.repeated for r in job.by_rank.values() if r.training.repeated}
    if not repeats:
        return None
    epoch = next(iter(repeats.values()))
    # The others are at the same line a moment later.
    culprits = {
        rank.rank
        for rank in job.by_rank.values()
        for other in rank.training.epochs
        if (other.number, other.epoch) == (epoch.number, epoch.epoch)
    }
    ranks = list(job.by_rank.values())
    rest = (rank for rank in ranks if rank.rank not in culprits and rank.rank not in repeats)
    is_whole = replicas.are_all_known(job, range(ranks[0].identity.world_size), ranks)
    if not is_whole or not all(_is_past(rank, epoch) for rank in rest):
        return None
    culprits.update(repeats)
    return error(
        "sampler-epoch-stuck",
        f"the epoch that began at step {epoch.step} repeats the order of the one before it",
        culprits,
        words.locate(culprits, epoch.site, "reads from the sampler"),
        [f"the DistributedSampler shuffles by its epoch, which is still {epoch.epoch}"],
        "call sampler.set_epoch(epoch) before each epoch's loop",
    )


def findings(job: Job) -> Iterator[Finding]:
    mismatches = list(filter(None, (_mismatch(*group) for group in _sampler_groups(job))))
    yield from mismatches
    if not mismatches:  # or the same batches are an effect
        yield from filter(None, map(_duplicates, replicas.find(job)))
    yield from filter(None, [_stuck(job)])
