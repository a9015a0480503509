"""Tells the story behind a disagreement, in the user's terms."""

from __future__ import annotations

import itertools
from typing import Iterator

from ddpguard._diagnose import causes, disagreements, models, shifts, words
from ddpguard._diagnose.disagreements import Disagreement, Side
from ddpguard._diagnose.verdict import PATIENCE, Verdict, as_warning, error
from ddpguard._finding import Finding
from ddpguard._ranks import name_ranks
from ddpguard._record import view
from ddpguard._record.facts import Block
from ddpguard._record.view import Call, Job, Rank

_SETTLING = 0.1  # torch may yet refuse a call's arguments, and the call then never happened
UNEVEN_FIX = (
    "give every rank the same number of batches (DistributedSampler, or drop_last), decide on "
    "early exits together (all_reduce the flag), or train inside `with model.join():`"
)
_ARGUMENT_FIXES = {
    "dtype": "convert the tensor to one dtype on every rank, also where a rank has no data",
    "size": "pass the same number of elements on every rank: pad to a common size, or use "
    "all_gather_object",
    "reduce op": "pass the same `op` on every rank",
    "root": "pass the same `src` or `dst` on every rank: it names the root, not the caller",
}


def verdicts(job: Job) -> Iterator[Verdict]:
    found = disagreements.find(job)
    for disagreement in found:
        finding = _explain(job, disagreement)
        entries = disagreement.entries
        if finding is None:
            continue
        # DDP's phases stand for real collectives, which the script may have matched by hand.
        if any(words.is_ddp(c) for _, c in entries) and all(
            c.state == view.DONE for _, c in entries
        ):
            yield as_warning(finding)
        else:
            yield Verdict(finding, ripe=job.over or _is_ripe(job, disagreement))


def lost_verdicts(job: Job) -> Iterator[Verdict]:
    """The ranks differ on a call that the records no longer hold."""
    explained = {found.sides[0].call.channel.key for found in disagreements.find(job)}
    for key, entries in disagreements.out_of_step(job).items():
        if key not in explained:
            group = words.group_of(entries[0][1].channel, entries[0][0].identity.world_size)
            summary = f"the members of {group} disagreed on a call that is no longer on record"
            fix = "compare operation, size, dtype, reduce op and root of the calls before these"
            locations = words.locate_calls(entries)
            yield as_warning(error("collective-mismatch", summary, [], locations, [], fix))


def _is_ripe(job: Job, disagreement: Disagreement) -> bool:
    entries = disagreement.entries
    ages = [
        max(
            rank.since(call.at) if rank.process != view.GONE else PATIENCE
            for rank, call in side.entries
        )
        for side in disagreement.sides
    ]
    fresh = [
        r.since(c.at) < _SETTLING
        for r, c in entries
        if c.state == view.BLOCKED and r.process == view.RUNNING
    ]
    call = disagreement.sides[0].call
    present = {rank.rank for rank, _ in entries}
    members = present if call.channel.target is not None else call.channel.members
    known = (job.by_rank.get(number) for number in members if number not in present)
    undecided = any(rank is not None and rank.process != view.GONE for rank in known)
    return not any(fresh) and (not undecided or min(ages) >= PATIENCE)


def _explain(job: Job, disagreement: Disagreement) -> Finding | None:
    entries, sides = disagreement.entries, disagreement.sides
    if causes.was_interrupted(entries):
        return None
    return (
        causes.hidden_exception(entries)
        or causes.unused_parameters(entries)
        or models.behind(job, disagreement)
        or _skipped_backward(sides)
        or _earlier_extra_call(job, sides)
        or _loop_ended(sides)
        or _uneven_steps(sides)
        or _arguments(sides)
        or _operations(sides)
    )


def _earlier_extra_call(job: Job, sides: list[Side]) -> Finding | None:
    for ahead, behind in itertools.permutations((sides[0], sides[-1])):
        parting = shifts.where_they_parted(job, *behind.entries[0], ahead.entries[0][0])
        if parting is not None:
            return explain_parting(parting, behind.call)
    return None


def explain_parting(parting: Disagreement, surfaced: Call) -> Finding:
    finding = _operations(parting.sides)
    finding.evidence.insert(
        0,
        "the backend paired the two, as they look alike; the ranks were out of step from there, "
        f"which showed in {words.name_of(surfaced)} at {words.place(surfaced.site)}",
    )
    return finding


def _loop_ended(sides: list[Side]) -> Finding | None:
    """A framework has said that its loop is over on one side, and on that side only."""
    for short, long in itertools.permutations((sides[0], sides[-1])):
        ended, other = (side.entries[0][0].status.loop_end for side in (short, long))
        is_in_step = long.call.epoch == short.call.epoch and long.call.step >= short.call.step
        has_both_ended = other is not None and long.call.step == short.call.step
        if ended and ended != other and is_in_step and not has_both_ended:
            return _finding(
                "uneven-steps",
                f"on {name_ranks(short.ranks)}, {ended.reason}; then {_activity(short)} "
                f"while {_activity(long)}",
                sides,
                [words.steps_so_far(rank for side in sides for rank, _ in side.entries)],
                ended.fix,
                short,
            )
    return None


def _culprits(sides: list[Side], suspect: Side | None = None) -> tuple[list[int], str]:
    """All but the largest side; and a note where that says nothing."""
    if len(sides[-1].entries) > len(sides[-2].entries):
        return [number for side in sides[:-1] for number in side.ranks], ""
    if suspect is not None:
        return suspect.ranks, ""
    everyone = [number for side in sides for number in side.ranks]
    return everyone, "no side is in the majority, so the records cannot tell which one is wrong"


def _agreement(sides: list[Side]) -> str:
    rank, call = min((entry for side in sides for entry in side.entries), key=lambda e: e[1].step)
    group = words.group_of(call.channel, rank.identity.world_size)
    if call.channel.target is not None:
        return f"this is message {call.position} between the two in {group}"
    if call.position == 1:
        return f"this is the first call on {group}"
    step = words.step_of(call)
    return f"the ranks agreed on {call.position - 1} calls on {group}" + (
        step and f", up to {step}"
    )


def _finding(
    code: str,
    summary: str,
    sides: list[Side],
    notes: list[str],
    fix: str,
    suspect: Side | None = None,
) -> Finding:
    culprits, doubt = _culprits(sides, suspect)
    shown = sides if len(sides) <= words.MOST_SIDES else [*sides[: words.MOST_SIDES - 1], sides[-1]]
    locations = words.locate_calls(entry for side in shown for entry in side.entries)
    modules = dict.fromkeys(side.call.site.module for side in shown if side.call.site.module)
    origin = f"the call comes from {words.listed(list(modules))}" if modules else ""
    return error(
        code, summary, culprits, locations, [*notes, origin, doubt, _agreement(sides)], fix
    )


def _activity(side: Side) -> str:
    ranks, name = side.ranks, words.name_of(side.call)
    action = f"{words.verb(ranks, 'was', 'were')} in" if words.is_ddp(side.call) else "called"
    hook = (
        f" in {side.call.site.hook}" if side.call.site.hook and not words.is_ddp(side.call) else ""
    )
    return f"{name_ranks(ranks)} {action} {name}{hook}"


def _skips(rank: Rank) -> int:
    return rank.status.skipped.count if rank.status.skipped else 0


def _skipped_backward(sides: list[Side]) -> Finding | None:
    in_backward = [
        s
        for s in sides
        if s.call.signature.op == view.DDP_GRADIENTS or s.call.flags & view.IN_BACKWARD
    ]
    fewest = min(_skips(rank) for side in sides for rank, _ in side.entries)
    for side in sides:
        rank, call = side.entries[0]
        is_due = call.flags & view.BACKWARD_DUE and not call.site.module and not words.is_ddp(call)
        # Otherwise it may just as well be an extra call between forward and backward.
        passed_it = is_due and in_backward and _comes_after(call, in_backward[0].call)
        if side not in in_backward and (passed_it or _skips(rank) > fewest):
            step = (
                call.step if passed_it or not rank.status.skipped else rank.status.skipped.last_step
            )
            other = next(other for other in reversed(sides) if other is not side)
            finding = _finding(
                "collective-mismatch",
                f"{name_ranks(side.ranks)} skipped the backward pass of step {step}; "
                f"then {_activity(side)} while {_activity(other)}",
                sides,
                ["DDP averages gradients inside backward, so it is a collective like any other"],
                "call backward on every rank; where a batch is of no use, multiply its loss by 0",
                side,
            )
            finding.culprit_ranks = side.ranks
            return finding
    return None


def _comes_after(call: Call, backward: Call) -> bool:
    """In the source, judged in the innermost function that both are in."""
    ours = {(frame.file, frame.function): frame.line for frame in words.user_frames(call.site)}
    for frame in words.user_frames(backward.site):
        line = ours.get((frame.file, frame.function))
        if line is not None and line != frame.line:
            return line > frame.line
    return False


def left_loop(rank: Rank, call: Call | None, still_looping: Call) -> str:
    """The loop that `still_looping` is in, if `rank` was in it until its previous call."""
    key, position = still_looping.channel.key, still_looping.position
    earlier = [c for c in rank.calls if c.channel.key == key and c.position < position]
    if not earlier or earlier[-1].epoch != still_looping.epoch:
        return ""
    now = words.loops(call.site) if call else []
    before = words.loops(earlier[-1].site)
    left = (loop for loop in words.loops(still_looping.site) if loop in before and loop not in now)
    return next((f"`{loop.text}` (line {loop.line})" for loop in left), "")


def _uneven_steps(sides: list[Side]) -> Finding | None:
    for short in sides:
        for long in reversed(sides):
            rank, call = short.entries[0]
            loop = "" if short is long else left_loop(rank, call, long.call)
            is_conditional = words.rank_condition(
                call.site, [long.call.site]
            ) or words.rank_condition(long.call.site, [call.site])
            is_same_step = (
                bool(call.site.module and long.call.site.module) and call.step == long.call.step
            )
            if loop and not is_conditional and not is_same_step and call.step <= long.call.step:
                return _finding(
                    "uneven-steps",
                    f"{name_ranks(short.ranks)} left the loop first: "
                    f"{_activity(short)} while {_activity(long)}",
                    sides,
                    [
                        words.steps_so_far(r for side in sides for r, _ in side.entries),
                        f"the loop is {loop}",
                        "if the ranks did run equally many steps, then this call is one that "
                        f"{name_ranks(long.ranks)} skipped",
                    ],
                    UNEVEN_FIX,
                )
    return None


def _arguments(sides: list[Side]) -> Finding | None:
    calls = [side.call for side in sides]
    is_message = calls[0].channel.target is not None
    if not is_message and (len({c.signature.op for c in calls}) > 1 or words.is_ddp(calls[0])):
        return None
    if not is_message and _are_different_calls(sides):
        return None
    aspects = {
        "dtype": [call.signature.dtype for call in calls],
        "size": [words.tensor_of(c.signature) for c in calls]
        if len({c.signature.elements for c in calls}) > 1
        else [],
        "reduce op": [call.signature.reduce_op for call in calls],
        "root": [f"root {words.root_of(call)}" for call in calls],
    }
    aspect, values = next((name, v) for name, v in aspects.items() if len(set(v)) > 1)
    parts = [f"{value} on {name_ranks(side.ranks)}" for side, value in zip(sides, values)]
    subject = "`send` and `recv` differ" if is_message else f"{words.name_of(calls[0])} differs"
    silent = all(call.state == view.DONE for side in sides for _, call in side.entries)
    note = "the backend raised no error, so the results of this call are wrong" if silent else ""
    fix = _ARGUMENT_FIXES[aspect]
    if aspect == "size" and calls[0].site.role:
        fix = calls[0].site.role.size_fix or fix
    if is_message:
        fix = "receive into a tensor with the size and dtype of the one that is sent"
    summary = f"{subject} in {aspect}: {words.listed(parts, 4)}"
    return _finding("collective-mismatch", summary, sides, [note], fix)


def _are_different_calls(sides: list[Side]) -> bool:
    """The same operation, from different steps, modules or a branch that only some ranks take."""
    calls = [side.call for side in sides]
    if len({(call.site.module, call.site.role and call.site.role.name) for call in calls}) > 1:
        return True
    if (
        len({words.line_key(call.site) for call in calls}) == 1
        or calls[0].signature.root is not None
    ):
        return False
    guarded = [words.rank_condition(c.site, [o.site for o in calls if o is not c]) for c in calls]
    return len({call.step for call in calls}) > 1 or (any(guarded) and not all(guarded))


def _is_lone_forward(call: Call, condition: Block | None) -> bool:
    is_forward = call.signature.op in (view.DDP_BUFFERS, view.DDP_BUCKETS)
    return is_forward and bool(call.flags & view.NO_GRAD or condition)


def fix_for_lone_call(call: Call, condition: Block | None) -> str:
    if _is_lone_forward(call, condition):
        what = "buffers" if call.signature.op == view.DDP_BUFFERS else "its bucket order"
        return (
            f"DDP's forward broadcasts {what}, so all ranks must call it together; "
            "evaluate through `model.module`, or on every rank"
        )
    if call.site.role is not None and call.site.role.fix:
        where = f"it is under `{condition.text}`; " if condition else ""
        return where + call.site.role.fix
    if condition is not None:
        return f"every rank must make this call; move it out of `{condition.text}`"
    if "(" in call.site.module:
        return (
            f"{call.site.module} communicates, so every rank must run it on every step, "
            "with a dummy input if it has no data"
        )
    return "every rank must make the same calls in the same order; make this one on all or on none"


def _operations(sides: list[Side]) -> Finding:
    summary = f"{_activity(sides[0])} while {_activity(sides[-1])}"
    if words.name_of(sides[0].call) == words.name_of(sides[-1].call):
        summary += " for something else"
    conditions = [
        words.rank_condition(
            side.call.site, [other.call.site for other in sides[:8] if other is not side]
        )
        for side in sides[:8]
    ]
    pairs = list(zip(sides, conditions))
    lone = [pair for pair in pairs if _is_lone_forward(pair[0].call, pair[1])]
    lone = lone or [pair for pair in pairs if pair[1] is not None]
    named = [p for p in pairs if p[0].call.site.role and p[0].call.site.role.fix]
    named.sort(key=lambda pair: not words.conditions(pair[0].call.site))
    side, condition = (
        lone or named or [p for p in pairs if "(" in p[0].call.site.module] or pairs
    )[0]
    is_two_models = all(side.call.signature.op == view.DDP_GRADIENTS for side in sides)
    notes = ["the backward passes belong to different DDP models" if is_two_models else ""]
    fix = fix_for_lone_call(side.call, condition)
    return _finding(
        "collective-mismatch", summary, sides, notes, fix, side if len(lone) == 1 else None
    )
