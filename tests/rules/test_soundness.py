"""Random programs, with a small simulator as the oracle.

A program is one list of blocking calls for each rank. The diagnosis sees the ranks at different
moments, and sometimes not at all, as it does across hosts.
"""

import copy
import random

import pytest
from support.records import ALL_REDUCE, BARRIER, Rank, channel, found

from ddpguard._model import view

SIGNATURES = [
    ALL_REDUCE,
    BARRIER,
    ALL_REDUCE._replace(elements=9, shape=(9,)),
    view.Signature("all_gather", "int64", 8),
]


def correct_program(rng):
    """All ranks follow one global order, so it can always finish."""
    size = rng.randint(2, 6)
    groups = [channel(range(size))]
    groups += [
        channel(sorted(rng.sample(range(size), rng.randint(2, size))), str(n + 1))
        for n in range(rng.randint(0, 3))
    ]
    program = [[] for _ in range(size)]
    for _ in range(rng.randint(3, 14)):
        group = rng.choice(groups)
        if rng.random() < 0.35:
            source, target = rng.sample(group.members, 2)
            program[source].append(("send", group, target))
            program[target].append(("recv", group, source))
        else:
            signature = rng.choice(SIGNATURES)
            for member in group.members:
                program[member].append(("collective", group, signature))
    return program


def with_fault(rng, program):
    """It may do no harm, as when two like calls swap places; the simulator decides."""
    calls = rng.choice(program)
    at, fault = rng.randrange(len(calls)), rng.choice(["drop", "repeat", "swap", "change"])
    if fault == "drop":
        del calls[at]
    elif fault == "repeat":
        calls.insert(at, calls[at])
    elif fault == "swap":
        calls.insert(rng.randrange(len(calls)), calls.pop(at))
    elif calls[at][0] == "collective":
        calls[at] = (*calls[at][:2], rng.choice(SIGNATURES))
    return program


def partners_are_there(ranks, rank):
    call = rank.calls[-1]
    on = call.channel
    members = on.members if on.target is None else (on.source, on.target)
    theirs = [
        next(
            (c for c in ranks[n].calls if c.channel.key == on.key and c.position == call.position),
            None,
        )
        for n in members
    ]
    return all(c and (on.target is not None or c.signature == call.signature) for c in theirs)


def simulate(rng, program):
    """Runs one interleaving to its end. Gives each rank's successive states."""
    ranks = [Rank(number, len(program)) for number in range(len(program))]
    history = [[copy.copy(rank)] for rank in ranks]
    for states in history:
        states[0].calls, states[0].positions, states[0].status = [], {}, copy.copy(states[0].status)

    def is_blocked(rank):
        return rank.calls and rank.calls[-1].state == view.BLOCKED

    while True:
        able = [
            r
            for r in ranks
            if r.process != view.GONE and (not is_blocked(r) or partners_are_there(ranks, r))
        ]
        if not able:
            return history
        rank = rng.choice(able)
        if is_blocked(rank):
            rank.calls[-1].state = view.DONE
        elif len(rank.calls) == len(program[rank.rank]):
            rank.exits()
        else:
            kind, group, detail = program[rank.rank][len(rank.calls)]
            if kind == "collective":
                rank.waits(detail, on=group)
            else:
                (rank.sends if kind == "send" else rank.receives)(detail, group=group)
        state = copy.copy(rank)
        state.calls, state.positions = list(map(copy.copy, rank.calls)), dict(rank.positions)
        state.status = copy.copy(rank.status)
        history[rank.rank].append(state)


def errors(ranks):
    return [code for severity, code, _ in found(ranks) if severity == "error"]


@pytest.mark.parametrize("seed", range(8))
def test_an_error_is_given_if_and_only_if_the_program_cannot_finish(seed):
    rng, outcomes = random.Random(seed), []
    for _ in range(80):
        program = correct_program(rng)
        is_sabotaged = rng.random() < 0.6 and all(program)
        program = with_fault(rng, program) if is_sabotaged else program
        for _ in range(2):
            history = simulate(rng, program)
            final = [states[-1] for states in history]
            finishes = all(rank.process == view.GONE for rank in final)
            assert finishes or is_sabotaged
            assert bool(errors(final)) != finishes, program
            for _ in range(10 if finishes else 0):
                stale = [rng.choice(states) for states in history if rng.random() < 0.9]
                assert errors(stale) == [], program
            outcomes.append(finishes)
    assert 20 < sum(outcomes) < len(outcomes) - 20
