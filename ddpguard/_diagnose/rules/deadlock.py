"""Finds ranks that wait for one another."""

from __future__ import annotations

from typing import Iterator

from ddpguard._diagnose import wording
from ddpguard._diagnose.analysis import endings
from ddpguard._diagnose.analysis.waits import Collective, Wait, Waits
from ddpguard._diagnose.rules import causes, groups
from ddpguard._diagnose.verdict import GRACE_PERIOD, Verdict, as_warning, new_finding
from ddpguard._model import view
from ddpguard._model.finding import Finding
from ddpguard._model.majority import has_majority, sides_of
from ddpguard._model.ranks import name_ranks
from ddpguard._model.view import Rank

STABLE_AFTER = 0.5  # the ranks are not read at one instant, and a call may be about to return
_QUICKLY_SENT = 1 << 16


def _is_stable(wait: Wait) -> bool:
    """Return whether the wait has lasted, by a heartbeat that checked threads and queues since."""
    rank = wait.rank
    began = max(wait.call.at, rank.progress_at if wait.call.state == view.QUEUED else 0.0)
    latest = max(call.at for call in rank.calls)
    # A large transfer that may do without the absent ranks could simply be under way.
    is_slow = wait.collective.any_will_do and (wait.call.signature.elements or 0) > _QUICKLY_SENT
    is_bounded = wait.call.flags & view.BOUNDED or (is_slow and wait.call.channel.target is None)
    return (
        not is_bounded
        and rank.heartbeat
        - max(began, latest if wait.call.state == view.BLOCKED else 0.0, rank.awake_since)
        >= STABLE_AFTER
    )


def _is_held_back(rank: Rank, its_waits: list[Wait], call: view.Call) -> list[Wait]:
    """Return the waits of `rank` that keep it from joining another rank's `call`."""
    key = call.channel.key
    queued = [wait for wait in its_waits if wait.call.state == view.QUEUED]
    made = next(
        (c for c in rank.calls if c.channel.key == key and c.position == call.position), None
    )
    if made is not None:
        is_known = not made.flags & view.OTHER_STREAM
        return [wait for wait in queued if is_known and wait.call.stream == made.stream]
    # A host that is free may yet make the call, in any stream.
    return [wait for wait in its_waits if wait.call.state != view.QUEUED]


def _stuck(waits: Waits, trust_threads: bool) -> dict[Wait, list[Wait]]:
    """Return the waits that can never end, each with the stuck waits that it depends on.

    It starts from all waits and strikes out those that something outside could end.
    """
    candidates = {wait for wait in waits.all if wait.collective.absent and _is_stable(wait)}
    collectives = wording.grouped(
        sorted(candidates, key=lambda w: w.rank.rank), lambda wait: wait.collective
    )
    holders: dict[tuple[Collective, int], list[Wait]] = {}
    dependants: dict[Wait, list[tuple[Collective, int]]] = {}
    missing: dict[Collective, int] = {}  # absent ranks that are still thought to be stuck
    for collective, members in collectives.items():
        missing[collective] = 0
        for number in collective.absent:
            rank = waits.job.by_rank[number]
            held = _is_held_back(rank, waits.by_rank.get(number, []), members[0].call)
            if held and candidates.issuperset(held) and not (trust_threads and rank.other_threads):
                holders[collective, number] = held
                missing[collective] += 1
                for wait in held:
                    dependants.setdefault(wait, []).append((collective, number))
    needed = {m: len(m.absent) if m.any_will_do else 1 for m in collectives}
    freed = [collective for collective in collectives if missing[collective] < needed[collective]]
    while freed:
        for wait in collectives.pop(freed.pop(), []):
            for edge in dependants.get(wait, []):
                if holders.pop(edge, None) is not None:
                    other = edge[0]
                    missing[other] -= 1
                    if missing[other] < needed[other]:
                        freed.append(other)
    result = {}
    for collective, members in collectives.items():
        first = next(
            holders[collective, n] for n in collective.absent if (collective, n) in holders
        )
        result.update(dict.fromkeys(members, first))
    return result


def _cycle(stuck: dict[Wait, list[Wait]]) -> list[Wait]:
    seen: dict[Wait, int] = {}
    wait = min(stuck, key=lambda wait: wait.rank.rank)
    while wait not in seen:
        seen[wait] = len(seen)
        wait = stuck[wait][0]
    return list(seen)[seen[wait] :]


def verdicts(waits: Waits) -> Iterator[Verdict]:
    stuck = _stuck(waits, trust_threads=True)
    finding = _explain(waits, stuck) if stuck else None
    if finding is not None:
        cycle = _cycle(stuck)
        collectives = {wait.collective for wait in cycle}
        calls = [(wait.rank, wait.call) for wait in waits.all if wait.collective in collectives]
        yield Verdict(finding, is_final=waits.job.over or _is_final(waits, cycle), calls=calls)


def timed_out(waits: Waits) -> Iterator[Verdict]:
    """Find a cycle that a timeout broke, if a rank in it then ended."""
    if any(endings.has_failed(wait.rank) for wait in [*waits.failed, *waits.all]):
        for verdict in verdicts(Waits(waits.job, with_failed=True)):
            if any(endings.has_failed(rank) for rank, _ in verdict.calls):
                yield verdict


def _is_final(waits: Waits, cycle: list[Wait]) -> bool:
    """Return whether it is too late for a rank that is still on its way to tip the majority."""
    undecided = any(
        number not in waits.by_rank and waits.job.by_rank[number].process != view.GONE
        for wait in cycle
        for number in wait.collective.absent
    )
    return not undecided or min(wait.seconds for wait in cycle) >= STABLE_AFTER + GRACE_PERIOD


def suspicion(waits: Waits) -> Finding | None:
    """Return a warning about a cycle that another of the script's threads could still break."""
    stuck = _stuck(waits, trust_threads=False)
    finding = _explain(waits, stuck) if stuck else None
    if finding is not None:
        finding.evidence.append(
            "another thread runs the script's code and could still break the cycle"
        )
        return as_warning(finding).finding
    return None


def _explain(waits: Waits, stuck: dict[Wait, list[Wait]]) -> Finding | None:
    cycle = _cycle(stuck)
    collectives = {wait.collective for wait in cycle}
    # Only stable waits prove the cycle, but all who have come to the same calls share its fate.
    stuck_collectives = {wait.collective for wait in stuck}
    waiting = [wait for wait in waits.all if wait.collective in stuck_collectives]
    waiting.sort(key=lambda wait: wait.rank.rank)
    involved = [wait for wait in waiting if wait.collective in collectives]
    entries = [(wait.rank, wait.call) for wait in cycle]
    everyone = [(wait.rank, wait.call) for wait in involved]
    if causes.was_interrupted(everyone):
        return None
    cause = causes.hidden_exception(everyone) or causes.unused_parameters(everyone)
    if cause is not None:
        return cause
    sides = sides_of(involved, lambda wait: wait.collective)
    blamed = sides[0] if len(sides) == 2 and has_majority(sides) else involved
    culprits = wording.numbers(wait.rank for wait in blamed)
    links = [
        f"rank {wait.rank.rank} waits in {wording.name_of(wait.call)} on "
        f"{wording.group_of(wait.call.channel, wait.rank.identity.world_size)} for rank "
        f"{after.rank.rank}"
        for wait, after in zip(cycle, [*cycle[1:], cycle[0]])
    ]
    if len(links) > wording.MOST_SIDES:
        links[wording.MOST_SIDES :] = [f"and so on, for {len(links)} ranks"]
    behind = wording.numbers(wait.rank for wait in waiting if wait.collective not in collectives)
    if behind:
        links.append(f"{name_ranks(behind)} {wording.verb(behind, 'waits', 'wait')} behind them")
    locations = wording.locate_calls(everyone)
    creating = [wait for wait in involved if wait.call.signature.op == view.NEW_GROUP]
    if creating:
        makers = wording.numbers(wait.rank for wait in creating)
        absent = name_ranks(creating[0].collective.absent)
        summary = f"{name_ranks(makers)} called `new_group`, and {absent} did not"
        return new_finding("group-mismatch", summary, culprits, locations, links, groups.FIX)
    order = [str(wait.rank.rank) for wait in cycle]
    chain = " -> ".join([*order, order[0]] if len(order) <= 8 else [*order[:6], "...", order[0]])
    summary = f"{name_ranks(wait.rank.rank for wait in involved)} wait for one another: {chain}"
    return new_finding("deadlock", summary, culprits, locations, links, _fix(entries))


def _fix(entries: list[tuple[Rank, view.Call]]) -> str:
    is_message = [call.channel.target is not None for _, call in entries]
    if all(is_message):
        if len({call.channel.tag for _, call in entries}) > 1:
            return "use the same tag on both sides, and let one send first while the other receives"
        return "let one side send first while the other receives, or use batch_isend_irecv"
    if any(is_message):
        return "pair every send with a recv before either rank enters the next collective"
    return (
        "make collectives on overlapping groups in one order on all ranks, and pass the "
        "same `group`"
    )
