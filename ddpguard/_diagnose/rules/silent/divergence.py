"""Finds replicas whose trained parameters differ."""

from __future__ import annotations

import dataclasses
from typing import Iterator, NamedTuple

from ddpguard._diagnose import wording
from ddpguard._diagnose.rules.silent import noise, replicas
from ddpguard._diagnose.rules.silent.replicas import Replicas, SampleRow
from ddpguard._diagnose.verdict import new_finding
from ddpguard._model.finding import Finding, Location
from ddpguard._model.majority import minority
from ddpguard._model.ranks import name_ranks
from ddpguard._model.training import LOADS, WEIGHTS, Sample, unpack_parts
from ddpguard._model.view import Job

# Relative. Unlike processors may round an update differently, by about 1e-7.
_TOLERANCE, _TOLERANCE_OF_ONE, _ALIKE = 1e-4, 1e-5, 1e-8
_AVERAGED_WITHIN = 128  # updates; a script that goes around DDP may average the weights by hand
_MOST_FINDINGS = 4  # for one model


class _Cause(NamedTuple):
    text: str
    fix: str
    culprits: list[int] | None = None
    locations: tuple[Location, ...] = ()
    is_seen: bool = True  # False: the ranks did the same, and it may have had different results


def _differs(row: SampleRow | None) -> bool:
    totals = [sample.total for sample in (row or {}).values()]
    return bool(totals) and max(totals) - min(totals) > _TOLERANCE


def _sides(row: SampleRow) -> list[list[int]]:
    sides: list[list[int]] = []
    for number in sorted(row, key=lambda number: row[number].total):
        if not sides or row[number].total - row[sides[-1][0]].total > _ALIKE:
            sides.append([])
        sides[-1].append(number)
    return sorted(sides, key=len)


def _at_the_end(group: Replicas, field: str) -> SampleRow | None:
    samples = {r.rank: getattr(each, field) for r, each in zip(group.ranks, group.weights)}
    shared = replicas.shared_rows({n: [s] if s else [] for n, s in samples.items()})
    return shared[0] if shared else None


def _any(row: SampleRow) -> Sample:
    return next(iter(row.values()))


def _at_rest(row: SampleRow) -> SampleRow | None:
    """Return the samples as they were between two steps, if every rank has such a one."""
    rested = {
        number: dataclasses.replace(sample, total=sample.at_rest)
        for number, sample in row.items()
        if sample.at_rest is not None
    }
    return rested if len(rested) == len(row) else None


def _without_shifts(
    rows: list[SampleRow], last: SampleRow | None
) -> tuple[list[SampleRow], SampleRow | None]:
    """Drop the differences within a pass, if the script puts its weights back after it."""
    rested = [_at_rest(row) if _differs(row) else row for row in rows]
    if not any(now and _differs(then) and not _differs(now) for then, now in zip(rows, rested)):
        return rows, last
    last = last and {n: dataclasses.replace(sample, total=0.0) for n, sample in last.items()}
    return [row for row in rested if row], last


def _compared(job: Job) -> Iterator[Replicas]:
    for group in replicas.find(job):
        seeing = group.without(group.lacking(WEIGHTS))
        if len(seeing.ranks) > 1 and not any(each.spoilt for each in group.weights):
            yield seeing


def findings(job: Job) -> Iterator[Finding]:
    for group in _compared(job):
        for _ in range(_MOST_FINDINGS):  # the ranks that agreed at first may have parted since
            finding = _judge(group) if len(group.ranks) > 1 else None
            if finding is None:
                break
            yield finding
            group = group.without(set(finding.culprit_ranks))


def disproof(job: Job, finding: Finding) -> str:
    """Return why `finding` was untrue, or "". It must hold of each model that may be meant."""
    culprits = set(finding.culprit_ranks)
    groups = [group for group in replicas.find(job) if culprits <= set(group.weights[0].members)]
    steps = []
    for group in groups:
        if group.lacking(WEIGHTS) or group.lacking(LOADS) or any(w.spoilt for w in group.weights):
            return ""
        history = _history(group)
        if not any(map(_differs, history)) or not _is_cited(group, finding):
            continue
        step = None if _judge(group) else _equal_again(group, history)
        if step is None:
            return ""
        steps.append(step)
    return f"the weights are equal again on all replicas at step {max(steps)}" if steps else ""


def _is_cited(group: Replicas, finding: Finding) -> bool:
    cited = {(at.file, at.line) for at in finding.locations}
    return all((at.file, at.line) in cited for at in _places(group)[:1])


def _places(group: Replicas) -> list[Location]:
    ranks = zip(group.ranks, group.weights)
    return wording.locate_all((rank.rank, each.site, "trains them") for rank, each in ranks)


def _rows(group: Replicas) -> list[SampleRow]:
    taken = {rank.rank: each.samples for rank, each in zip(group.ranks, group.weights)}
    return replicas.shared_rows(taken)


def _history(group: Replicas) -> list[SampleRow]:
    """Return every sample of all of the weights, oldest first."""
    history = [row for taken in _rows(group) for row in (taken, _at_rest(taken))]
    return [row for row in (*history, _at_the_end(group, "final")) if row]


def _equal_again(group: Replicas, history: list[SampleRow]) -> int | None:
    """Return the latest step at which they were equal, if the script itself made them so."""
    first = next(n for n, row in enumerate(history) if _differs(row))
    equal = [row for row in history[first:] if not _differs(row)]
    takes_turns = any(each.shared_by_hand for each in group.weights) or any(
        row and not _differs(row) for row in map(_at_rest, filter(_differs, _rows(group)))
    )
    if not equal or (_differs(history[-1]) and not takes_turns):
        return None
    since = _any(history[first - 1]).step if first else 0
    step = _any(equal[-1]).step
    loads = (load for rank in group.ranks for load in rank.training.loads)
    is_hidden = any(load.step >= _any(history[first]).step for load in loads)
    load = _load(group, since)
    was_a_fault = _settings(history[first:]) or (load and load.is_seen)
    has_joined = any(seen.joined for _, seen in group.batches())  # `join` copies weights
    return None if is_hidden or was_a_fault or has_joined else step


def _judge(group: Replicas) -> Finding | None:
    last, final = _at_the_end(group, "last"), _at_the_end(group, "final")
    first = group.weights[0]
    if not (_differs(last) or _differs(final)) and all(
        each.samples == first.samples for each in group.weights
    ):
        return None
    rows, last = _without_shifts(_rows(group), last)
    if not first.owned and (not rows or _differs(rows[0])):
        return None  # shards, or heads that are meant to be each rank's own
    agreed = max((n + 1 for n, row in enumerate(rows) if not _differs(row)), default=0)
    apart = rows[agreed:]
    cause = _cause(group, rows[max(0, agreed - 1) :] + ([last] if last else []), agreed > 0)
    if last and any(load.step >= _any(last).step for r in group.ranks for load in r.training.loads):
        final = None  # the script has gone on to its best or averaged weights
    if not _is_lasting(group, apart, last, final):
        return None
    is_explained = cause is not None and cause.is_seen
    if not is_explained and noise.may_explain(apart, group.have_ended, _differs(final)):
        return None
    apart += [row for row in (last, final) if row and _differs(row)]
    since = _any(rows[agreed - 1]).step if agreed else 0
    return _finding(group, apart, since, cause)


def _is_lasting(
    group: Replicas, apart: list[SampleRow], last: SampleRow | None, final: SampleRow | None
) -> bool:
    """Return whether the difference stays, unlike those of local SGD or of perturbed weights."""
    unsynced = any(each.unsynced for each in group.weights)
    bypassed = max(each.bypassed for each in group.weights)
    if (unsynced or bypassed) and any(each.shared_by_hand for each in group.weights):
        return False
    if final is not None and not _differs(final):
        return False
    if unsynced:
        return group.have_ended and len(apart) >= 2
    if final is not None:
        return bool(apart) or _differs(last) or bool(last and _settings([last]))
    if group.have_ended and (_differs(last) or (apart and not group.weights[0].owned)):
        return True
    is_named = any(all(sample.parts for sample in row.values()) for row in apart)
    is_early = 0 < bypassed < _AVERAGED_WITHIN
    return len(apart) >= 2 and (is_named or group.have_ended) and not is_early


def _cause(group: Replicas, rows: list[SampleRow], began_equal: bool) -> _Cause | None:
    """Find why the replicas differ. `rows` start where they last agreed, if they ever did."""
    if not group.weights[0].owned:
        return _Cause(
            "the optimizer trains them, but DDP does not own them, so their gradients are never "
            "averaged",
            "make them part of the module, with requires_grad=True, before wrapping it in DDP; "
            "or wrap their module too",
        )
    since = _any(rows[0]).step if began_equal else 0
    if any(each.bypassed for each in group.weights) and not _is_mostly_reduced(group):
        return _Cause(
            "the forward pass bypassed the DDP wrapper, so gradients were never averaged",
            "train through the wrapper: call `model(x)`, not `model.module(x)`, a method of the "
            "inner module, or the module from before it was wrapped",
        )
    load = _load(group, since)
    if load is not None and load.culprits:
        return load
    return _settings(rows) or _uneven_updates(group) or load


def _is_mostly_reduced(group: Replicas) -> bool:
    """Return whether the updates were averaged. A GAN may bypass DDP and drop those gradients."""
    samples = [*group.weights[0].samples, *filter(None, [group.weights[0].last])]
    return bool(samples) and all(sample.reductions and sample.alone <= 0 for sample in samples)


def _load(group: Replicas, since: int) -> _Cause | None:
    if group.lacking(LOADS):
        return None
    until = min((each.last.step for each in group.weights if each.last), default=1 << 62)
    # An optimizer's state may take many steps to show in the weights.
    for what, earliest in (("model", since), ("optimizer", 0)):
        loads = {
            rank.rank: [
                load
                for load in rank.training.loads
                if load.what == what and earliest <= load.step < until
            ]
            for rank in group.ranks
        }
        fewest = min(map(len, loads.values()))
        extra = [number for number, made in loads.items() if len(made) > fewest]
        if extra or (fewest and what == "model"):
            loaders = extra or list(loads)
            load = loads[loaders[0]][-1]
            when = f"after step {load.step}" if load.step else "before the first step"
            who = f"only {name_ranks(extra)}" if extra else "each rank"
            return _Cause(
                f"{who} loaded a checkpoint into the {what}, {when}",
                "load the same checkpoint on every rank; DDP copies rank 0's weights only once, "
                "when it wraps the model, and never an optimizer's state",
                extra,
                tuple(wording.locate(loaders, load.site, f"loads the {what}")),
                is_seen=bool(extra),
            )
    return None


def _settings(rows: list[SampleRow]) -> _Cause | None:
    for row in rows:
        known = {n: sample.settings for n, sample in row.items() if sample.settings}
        sides = replicas.sides_by(known)
        if len(sides) < 2:
            continue
        values = [dict(p.partition("=")[::2] for p in known[side[0]].split(";")) for side in sides]
        names = dict.fromkeys(name for each in values for name in each)
        differences = [
            f"{name} is "
            + wording.listed(
                [f"{v.get(name, 'unset')} on {name_ranks(side)}" for side, v in zip(sides, values)],
                4,
            )
            for name in names
            if len({each.get(name) for each in values}) > 1
        ]
        return _Cause(
            f"the optimizer's settings differ at step {_any(row).step}: "
            + "; ".join(differences[:3]),
            "step the scheduler on every rank; if a metric drives it, all-reduce that first",
        )
    return None


def _uneven_updates(group: Replicas) -> _Cause | None:
    if any(each.unsynced for each in group.weights):
        return _Cause(
            "the weights were updated from gradients that DDP had not averaged, as under `no_sync`",
            "run the last backward pass before each optimizer step outside `no_sync`; for local "
            "SGD, average the weights",
        )
    joined = [rank.rank for rank, seen in group.batches() if seen.joined]
    if joined:
        return _Cause(
            f"{name_ranks(joined)} sat out steps in `join`, which does not restore optimizer state",
            "give all ranks as many batches, or share the optimizer's state after each `join`",
            joined,
        )
    return None


def _names(group: Replicas, apart: list[SampleRow]) -> list[str]:
    names = group.weights[0].names.split("\n")
    for row in apart:
        distinct = {sample.parts for sample in row.values()}
        columns = enumerate(zip(*map(unpack_parts, distinct)))
        places = [n for n, column in columns if max(column) - min(column) > _TOLERANCE_OF_ONE]
        if places:
            return [names[place] if place < len(names) else f"tensor {place}" for place in places]
    return []


def _finding(group: Replicas, apart: list[SampleRow], since: int, cause: _Cause | None) -> Finding:
    sides, names, step = _sides(apart[0]), _names(group, apart), _any(apart[0]).step
    cause = cause or _Cause(
        "",
        "look for code that changes weights or gradients on some ranks only: a skipped optimizer "
        "step, per-rank noise, clipping by a local value, or an in-place update in forward",
    )
    culprits = cause.culprits or minority(sides)
    are_few = len(culprits) < len(group.ranks)
    who = f"on {name_ranks(culprits)} differ from the others'" if are_few else None
    when = f"between steps {since} and {step}" if 0 < since < step else f"by step {step}"
    return new_finding(
        "replicas-diverged",
        f"the weights {who or f'differ between {name_ranks(culprits)}'}; it began {when}",
        culprits,
        [*cause.locations, *_places(group)],
        [f"the first that differ: {wording.listed(names, 3)}" if names else "", cause.text],
        cause.fix,
    )
