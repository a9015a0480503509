"""Traces a NaN or infinity in the weights back to the rank and step that produced it."""

from __future__ import annotations

from typing import Iterator

from ddpguard._diagnose import wording
from ddpguard._diagnose.rules.silent import replicas
from ddpguard._diagnose.rules.silent.replicas import Replicas
from ddpguard._diagnose.verdict import new_finding
from ddpguard._model.finding import Finding
from ddpguard._model.ranks import name_ranks
from ddpguard._model.training import LOSSES, WEIGHTS, BadLoss, NonFinite
from ddpguard._model.view import Job

_SURELY_PUBLISHED = 600  # steps after which a rank's next sample must have shown it too


def findings(job: Job) -> Iterator[Finding]:
    for group in replicas.find(job):
        damage = [each.spoilt for each in group.weights if each.spoilt]
        if not damage:
            continue
        first = min(damage, key=lambda each: each.step)
        seeing = group.without(group.lacking(WEIGHTS))
        if all(
            each.spoilt
            or replicas.is_done_training(rank)
            or rank.step > first.step + _SURELY_PUBLISHED
            for rank, each in zip(seeing.ranks, seeing.weights)
        ):
            yield _finding(group, first, max(each.after for each in damage))


def _finding(group: Replicas, damage: NonFinite, finite_at: int) -> Finding:
    firsts = {rank.rank: seen.bad_losses[0] for rank, seen in group.batches() if seen.bad_losses}
    earliest = min((bad.update for bad in firsts.values()), default=damage.update)
    origins = {number: bad for number, bad in firsts.items() if bad.update == earliest}
    reached = (
        f"it had reached the weights by step {damage.step}: "
        f"{wording.listed(damage.names, 3, damage.count)}"
    )
    step = min((bad.step for bad in origins.values()), default=damage.step)
    seeing = group.without(group.lacking(WEIGHTS))
    culprits = [r.rank for r, each in zip(seeing.ranks, seeing.weights) if each.spoilt]
    culprits = culprits if len(culprits) < len(seeing.ranks) else []
    locations = wording.locate(wording.numbers(group.ranks), group.weights[0].site, "trains them")
    if group.lacking(LOSSES):  # the first bad loss may be one that went unseen
        return new_finding(
            "non-finite",
            f"a NaN or infinity entered the weights between steps {finite_at} and {damage.step}",
            culprits,
            locations,
            [f"the losses of {name_ranks(group.lacking(LOSSES))} were not checked", reached],
            "check the batches and losses of those steps; torch.autograd.detect_anomaly() names "
            "the operation",
        )
    # Non-finite weights make every rank's loss non-finite at once.
    is_effect = len(origins) == len(group.ranks) and finite_at < step
    if origins and earliest < damage.update:
        fed = {number: bad for number, bad in origins.items() if bad.came_with_input}
        if fed or not is_effect:
            return _from_forward(fed or origins, len(group.ranks), reached)
    when = f"in step {step - 1}" if origins else f"between steps {finite_at} and {damage.step}"
    is_sure = earliest >= damage.update
    return new_finding(
        "non-finite",
        f"a NaN or infinity entered the weights {when}, in the backward pass or the update",
        culprits,
        locations,
        [
            "every rank's loss had been finite until then, and gradients are averaged, so no rank "
            "can be named",
            "" if is_sure else f"or else every rank's forward pass produced it at step {step}",
            reached,
        ],
        "look for sqrt, norm, log or pow at zero, also in the unused branch of torch.where; "
        "torch.autograd.detect_anomaly() names the operation",
    )


def _from_forward(origins: dict[int, BadLoss], size: int, reached: str) -> Finding:
    bad = min(origins.values(), key=lambda each: each.step)
    source = "; ".join(bad.inputs or ())
    fix = (
        "look at that batch's targets, and for a log, a division or an overflow in the forward "
        "pass or the loss; a learning rate that is too high does it too"
    )
    if bad.came_with_input:
        source = f"it came in with the input: {source}"
        fix = "find the bad sample in that rank's batch, and check samples in the data set"
    elif bad.inputs is None:
        source = "the model's inputs were not seen"
    else:
        source = source or "the model's inputs were finite, so it arose in the model or the loss"
    spread = "; averaging the gradients spread it to the others" if len(origins) < size else ""
    return new_finding(
        "non-finite",
        f"{name_ranks(origins)} first produced a NaN or infinity, in the loss of step {bad.step}",
        origins,
        wording.locate(origins, bad.site, "non-finite loss"),
        [source, reached + spread],
        fix,
    )
