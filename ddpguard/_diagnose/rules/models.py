"""Compares the modules that the ranks hand to DDP."""

from __future__ import annotations

import itertools
from typing import Iterator

from ddpguard._diagnose import wording
from ddpguard._diagnose.analysis.disagreements import Disagreement
from ddpguard._diagnose.verdict import GRACE_PERIOD, Verdict, new_finding
from ddpguard._model import advice, view
from ddpguard._model.facts import Model, TensorInfo, members_in
from ddpguard._model.finding import Finding
from ddpguard._model.majority import has_majority, minority, sides_of
from ddpguard._model.ranks import name_ranks
from ddpguard._model.view import Job, Rank

_MOST_DIFFERENCES = 5


def _layout(model: Model) -> tuple[object, ...]:
    """Return what DDP pairs by position. Names may differ harmlessly, as with `_orig_mod.`."""
    return tuple((tensor.kind, tensor.shape, tensor.dtype) for tensor in model.tensors)


def _key(model: Model, names: set[str]) -> tuple[object, ...]:
    order = tuple(tensor.name for tensor in model.tensors)
    return _layout(model), order if set(order) == names else ()


def _sides(built: list[tuple[Rank, Model]]) -> list[list[tuple[Rank, Model]]]:
    if all(model.tensors == built[0][1].tensors for _, model in built):
        return [built]
    names = {tensor.name for tensor in built[0][1].tensors}
    same_names = all({tensor.name for tensor in model.tensors} == names for _, model in built)
    return sides_of(built, lambda entry: _key(entry[1], names if same_names else set()))


def _constructions(job: Job) -> Iterator[list[tuple[Rank, Model]]]:
    # Of a rank's models at one position, DDP refused all but the last.
    built = (
        (rank, model)
        for rank in job.by_rank.values()
        for model in {(model.channel, model.position): model for model in rank.models}.values()
    )
    yield from wording.grouped(built, lambda entry: (entry[1].channel, entry[1].position)).values()


def verdicts(job: Job) -> Iterator[Verdict]:
    for built in _constructions(job):
        sides = _sides(built)
        if len(sides) < 2 or _is_harmless([side[0][1] for side in sides]):
            continue
        model = built[0][1]
        calls = [
            (rank, call)
            for rank, _ in built
            for call in rank.calls
            if call.channel.key == model.channel
            and call.signature.op in (view.DDP_VERIFY, view.DDP_STATE)
            and model.position < call.position <= model.position + 2
        ]
        if _is_refused(built) and all(call.state == view.DONE for _, call in calls):
            continue  # the script caught that, and the failed call is no longer on record
        members = members_in(model.channel)
        is_complete = len(built) >= sum(number in job.by_rank for number in members)
        ages = [rank.since(call.at) for rank, call in calls]
        is_old = min(ages, default=0.0) >= GRACE_PERIOD
        is_decided = is_complete and not any(_is_being_checked(*entry) for entry in built)
        yield Verdict(_finding(sides), is_final=job.over or is_decided or is_old, calls=calls)


def _is_refused(built: list[tuple[Rank, Model]]) -> bool:
    return any(model.refused for _, model in built)


def _is_being_checked(rank: Rank, model: Model) -> bool:
    """Return whether DDP's own check may be about to raise, which the script may catch."""
    latest = next((c for c in reversed(rank.calls) if c.channel.key == model.channel), None)
    if latest is None or latest.position <= model.position:
        return rank.process == view.RUNNING and not model.refused
    return latest.signature.op == view.DDP_VERIFY and latest.state == view.BLOCKED


def _is_harmless(models: list[Model]) -> bool:
    """Return whether the models differ only in buffers, which DDP is not asked to broadcast."""

    def parameters(model: Model) -> list[TensorInfo]:
        return [tensor for tensor in model.tensors if tensor.kind != "buffer"]

    return all(parameters(m) == parameters(models[0]) and not m.shares_buffers for m in models)


def behind(job: Job, disagreement: Disagreement) -> Finding | None:
    """Return the difference between models that explains a disagreement in DDP's own calls."""
    calls = [side.call for side in disagreement.sides]
    if len({call.signature.op for call in calls}) > 1 or not wording.is_ddp(calls[0]):
        return None
    for built in _constructions(job):
        sides = _sides(built)
        if (
            len(sides) > 1
            and built[0][1].channel == calls[0].channel.key
            and not _is_refused(built)
        ):
            return _finding(sides)
    return None


def _describe(tensor: TensorInfo) -> str:
    frozen = ", frozen" if tensor.kind == "frozen parameter" else ""
    return f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]{frozen}"


def _differences(odd: Model, usual: Model, here: str, there: str) -> Iterator[str]:
    ours, theirs = ({tensor.name: tensor for tensor in model.tensors} for model in (odd, usual))
    for name, tensor in ours.items():
        other = theirs.get(name)
        kind = tensor.kind.split()[-1]
        if other is None:
            yield f"{kind} {name} exists on {here} but not on {there}"
        elif other != tensor:
            yield (
                f"{kind} {name} is {_describe(tensor)} on {here} but {_describe(other)} on {there}"
            )
    for name, tensor in theirs.items():
        if name not in ours:
            yield f"{tensor.kind.split()[-1]} {name} exists on {there} but not on {here}"
    if ours.keys() == theirs.keys():
        for first, second in itertools.islice(((a, b) for a, b in zip(ours, theirs) if a != b), 1):
            yield f"the order differs: {first} on {here} is in the place of {second} on {there}"


def _finding(sides: list[list[tuple[Rank, Model]]]) -> Finding:
    ranks = [wording.numbers(rank for rank, _ in side) for side in sides]
    here, there = name_ranks(ranks[0]), name_ranks(ranks[-1])
    differences = list(_differences(sides[0][0][1], sides[-1][0][1], here, there))
    more = len(differences) - _MOST_DIFFERENCES
    return new_finding(
        "model-mismatch",
        f"the ranks built different models: {differences[0]}",
        minority(ranks),
        wording.locate_all(
            (rank.rank, model.site, f"DDP over {len(model.tensors)} tensors (variant {variant})")
            for variant, side in enumerate(sides, 1)
            for rank, model in side
        ),
        [
            *differences[1:_MOST_DIFFERENCES],
            f"and {more} more differences" if more > 0 else "",
            "" if has_majority(ranks) else wording.NO_MAJORITY,
        ],
        advice.SAME_MODEL,
    )
