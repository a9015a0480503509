"""Random programs, with a small simulator as the oracle.

On gloo, a program is one list of blocking calls for each rank; on NCCL, it also has streams, events
and hosts that run ahead. The diagnosis sees the ranks at different moments, and sometimes not at
all, as it does across hosts. SOUNDNESS_SEEDS sets how many batches of NCCL programs to run.
"""

import copy
import os
import random

import pytest
from support import gpu_programs
from support.gpu_programs import FOREVER, STREAMS, Compute, Sleep
from support.gpu_simulator import Simulation
from support.records import ALL_REDUCE, BARRIER, Rank, channel, found, verdicts

from ddpguard._diagnose.analysis.order import Order, is_seen_unfinished
from ddpguard._diagnose.analysis.waits import waited_calls
from ddpguard._model import view

SEEDS = range(int(os.environ.get("SOUNDNESS_SEEDS", "2")))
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


def stale_view(rng, run):
    """Each rank at a moment of its own, and perhaps with only its latest and its awaited calls."""
    ranks = []
    for number, host in enumerate(run.hosts):
        settled = [moment[number] for moment in run.moments] if rng.random() < 0.7 else []
        rank = copy.copy(rng.choice(settled or host.recorder.views))
        if rng.random() < 0.2:
            latest = {call.channel.key: call for call in rank.calls}
            kept = {call.index for call in [*latest.values(), *waited_calls(rank)]}
            rank.calls = [call for call in rank.calls if call.index in kept]
        ranks += [rank] if rng.random() < 0.93 else []
    return ranks


def check_healthy(rng, run):
    after_pause = [b for a, b in zip(run.moments, run.moments[1:]) if b[0].now - a[0].now > 5]
    for ranks in [*run.moments[2::4], *after_pause, *(stale_view(rng, run) for _ in range(12))]:
        for verdict in verdicts(ranks):
            assert not verdict.is_error, (verdict.finding, run.program)
            assert verdict.finding.code != "transport-stalled", run.program


def sees_every_wait(run):
    """Return whether nothing is hidden, not even the end of a call that has begun."""
    calls = [(rank, call) for rank in run.moments[-1] for call in rank.calls]
    has_unseen_end = any(
        Order(rank).is_unfinished(call) and call.gpu and call.gpu.has_begun
        for rank, call in calls
        if not is_seen_unfinished(call)
    )
    # NCCL connects neighbours, so it is not known which ranks a first collective holds up.
    return not (run.program.hides or run.program.connects or has_unseen_end)


@pytest.mark.parametrize("seed", SEEDS)
def test_nccl_ranks_that_follow_one_order_are_never_stopped(seed):
    rng = random.Random(seed)
    for _ in range(25):
        run = Simulation(rng, gpu_programs.ordered(rng))
        assert run.has_finished, run.program
        check_healthy(rng, run)


@pytest.mark.parametrize("seed", SEEDS)
def test_nccl_ranks_with_orders_of_their_own_are_stopped_only_if_they_cannot_finish(seed):
    rng, outcomes = random.Random(seed), set()
    for _ in range(70):
        run = Simulation(rng, gpu_programs.disturbed(rng))
        if not run.has_finished:
            severity, code, _ = found(run.moments[-1])[0]
            assert severity == "error" or not sees_every_wait(run), run.program
            assert code not in ("transport-stalled", "device-stalled"), run.program
            outcomes.add(code)
        elif not run.has_disagreed:
            check_healthy(rng, run)
            outcomes.add("finished")
    assert outcomes >= {"finished", "deadlock"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("code", ["device-stalled", "rank-stalled"])
def test_a_stuck_gpu_or_a_sleeping_host_is_named_and_no_other_rank(code, seed):
    rng = random.Random(seed)
    for _ in range(30):
        program = gpu_programs.ordered(rng)
        culprit, kernel = rng.randrange(program.size), Compute(rng.choice(STREAMS[:2]), FOREVER)
        own = program.ranks[culprit]
        own.insert(rng.randint(0, len(own)), kernel if code == "device-stalled" else Sleep(FOREVER))
        run = Simulation(rng, gpu_programs.ending_together(program))
        [(severity, given, named)] = found(run.moments[-1])
        # If it is not seen that a host waits for a call that no stream awaits, it seems late.
        seem_late = {
            rank.rank
            for rank, host in zip(run.moments[-1], run.hosts)
            if host.waits_unseen and any(call.state == view.OPEN for call in rank.calls)
        }
        assert severity == "warning" and named and set(named) <= {culprit, *seem_late}, program
        assert given == code or any(run.hosts[n].waits_unseen for n in named), program


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cut_link_is_blamed_on_no_rank_where_every_wait_is_seen(seed):
    rng, codes = random.Random(seed), []
    for _ in range(30):
        program = gpu_programs.ending_together(gpu_programs.ordered(rng))
        run = Simulation(rng, program, cut_after=rng.randrange(program.size))
        assert errors(run.moments[-1]) == [], program
        codes += [code for _, code, _ in found(run.moments[-1])]
        if sees_every_wait(run):
            assert found(run.moments[-1]) == [("warning", "transport-stalled", [])], program
    assert codes.count("transport-stalled") > 20
