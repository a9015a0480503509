"""When a glance may stand in for the monitor's rules, on plain records."""

import copy
import random

import pytest
from support.records import ALL_REDUCE, BARRIER, NOW, channel, found, site, world

from ddpguard._monitor.flow import Flow
from ddpguard._record import facts, view
from ddpguard._record.tempo import Tempo
from ddpguard._record.training import Training


def settled(ranks, usual_pause=0.0):
    """The rules have seen these, in good order, for some seconds."""
    tempo = Tempo(NOW)
    tempo.usual_pause = usual_pause
    flow, seen = Flow(tempo), copy.deepcopy([rank.call() for rank in ranks])
    for now in (NOW - 5, NOW):
        flow.note_look(seen, False, now)
    return flow


def test_glances_begin_after_a_calm_while_and_never_replace_the_rules_for_long():
    flow, ranks = Flow(Tempo(0)), world(2)
    flow.note_look(ranks, False, 0)
    assert not flow.allows_a_glance(1)
    flow.note_look(ranks, False, 3)
    assert flow.allows_a_glance(4) and not flow.allows_a_glance(20)
    flow.note_look(ranks, True, 5)
    flow.note_look(ranks, False, 6)
    assert not flow.allows_a_glance(7)


def test_like_calls_are_routine_even_if_one_rank_is_ahead():
    ranks = world(3)
    flow = settled(ranks)
    for rank in [*ranks, *ranks, ranks[0]]:
        rank.call()
    assert flow.is_routine(ranks)


def test_fresh_calls_stand_in_for_a_slow_heartbeat():
    ranks = world(2)
    flow = settled(ranks)
    for rank in ranks:
        rank.call(ago=0.02).heartbeat = NOW - 2
    assert flow.is_routine(ranks)


@pytest.mark.parametrize(("waited", "is_routine"), [(0.5, True), (1.5, False)])
def test_a_wait_within_a_slow_step_is_routine(waited, is_routine):
    ranks = world(2)
    flow = settled(ranks, usual_pause=1.0)
    ranks[0].waits(ago=waited)
    assert flow.is_routine(ranks) == is_routine


CHANGES = {
    "another call": lambda rank: rank.call(BARRIER),
    "another line": lambda rank: rank.call(at=site(11)),
    "a call that no other rank has made": lambda rank: rank.call(on=channel([0, 1], "1")),
    "a wait": lambda rank: rank.waits(ago=0.5),
    "a failed call": lambda rank: rank.call(state=view.FAILED),
    "an exit": lambda rank: rank.exits(),
    "a death": lambda rank: rank.dies("SIGKILL"),
    "a stale heartbeat": lambda rank: setattr(rank, "heartbeat", NOW - 2),
    "a new sample": lambda rank: setattr(rank, "training", Training(serial=1)),
    "a new status": lambda rank: setattr(rank.status, "phase", facts.SETUP),
}


@pytest.mark.parametrize("change", CHANGES)
def test_anything_else_goes_to_the_rules(change):
    ranks = world(3)
    flow = settled(ranks)
    CHANGES[change](ranks[1])
    ranks[0].call(), ranks[2].call()
    assert not flow.is_routine(ranks)


def test_a_glance_never_passes_what_the_rules_would_find():
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        ranks = world(3)
        flow, groups = settled(ranks), [ranks[0].world, channel([0, 1], "1")]
        for group in rng.choices(groups, k=rng.randint(1, 12)):
            for rank in ranks[: len(group.members)]:
                rank.call(BARRIER if rng.random() < 0.04 else ALL_REDUCE, on=group)
        findings = found(ranks)
        for rank in ranks:  # the least that a glance reads
            rank.calls = list({call.channel.key: call for call in rank.calls}.values())
        outcomes.add((flow.is_routine(ranks), bool(findings)))
    assert outcomes == {(True, False), (False, True)}
