import pytest
from support.records import BARRIER, NOW, channel, found, site, told, verdicts, world

from ddpguard._model import facts, view

NCCL = [channel([0, 1], name, "nccl") for name in "12"]


def facing():
    first, second = world(2)
    return first.receives(1), second.receives(0)


def test_a_cycle_is_a_deadlock():
    assert found(facing()) == [("error", "deadlock", [0, 1])]


def test_a_chain_that_ends_at_a_running_rank_is_not():
    ranks = world(3)
    ranks[0].receives(1), ranks[1].receives(2)
    assert found(ranks) == []
    assert found(ranks, warn_after=3) == [("warning", "rank-stalled", [2])]


def test_a_cycle_that_a_thread_could_break_is_a_warning_at_most():
    ranks = facing()
    ranks[0].other_threads = True
    assert found(ranks) == []
    assert found(ranks, warn_after=3) == [("warning", "deadlock", [0, 1])]
    assert found(ranks, warn_after=3, strict=True) == [("warning", "deadlock", [0, 1])]


@pytest.mark.parametrize("change", [{"at": NOW - 0.1}, {"flags": view.BOUNDED}])
def test_a_fresh_or_bounded_wait_is_no_proof(change):
    ranks = facing()
    vars(ranks[0].calls[0]).update(change)
    assert found(ranks) == []


def test_a_stale_view_is_no_proof():
    ranks = facing()
    ranks[0].heartbeat = ranks[0].calls[0].at
    assert found(ranks) == []


@pytest.mark.parametrize(("ago", "heard_ago"), [(5.0, 0.0), (0.1, 0.0), (0.7, 0.4)])
def test_a_rank_counts_for_its_side_of_a_cycle_however_fresh_its_wait(ago, heard_ago):
    ranks = world(3)
    ranks[0].receives(1), ranks[1].waits(BARRIER), ranks[2].waits(BARRIER, ago=ago)
    ranks[2].heartbeat = NOW - heard_ago
    assert found(ranks) == [("error", "deadlock", [0])]
    assert "ranks 0-2 wait for one another" in told(ranks)


@pytest.mark.parametrize(
    ("ago", "has_come", "is_final"), [(0.7, False, False), (0.7, True, True), (2.0, False, True)]
)
def test_a_cycle_waits_briefly_for_a_rank_that_has_taken_no_side(ago, has_come, is_final):
    ranks = world(3)
    ranks[0].receives(1, ago=ago), ranks[1].waits(BARRIER, ago=ago)
    if has_come:
        ranks[2].waits(BARRIER, ago=0.1)
    assert [(v.finding.code, v.is_final) for v in verdicts(ranks)] == [("deadlock", is_final)]


def test_a_receive_from_any_rank_needs_only_one_sender():
    ranks = world(3)
    ranks[0].receives(None), ranks[1].receives(0)
    assert found(ranks) == []
    ranks[2].receives(0)
    assert [code for _, code, _ in found(ranks)] == ["deadlock"]


def test_a_broadcast_may_reach_one_rank_before_another_has_joined():
    ranks = world(3)
    ranks[1].waits(view.Signature("broadcast", "float32", 1, "", 0))
    ranks[2].receives(1)
    assert found(ranks) == []


def test_queued_calls_deadlock_in_one_lane_but_not_in_two():
    def job(stream):
        ranks = world(2)
        for rank in ranks:
            rank.queues(on=NCCL[rank.rank], stream=1).queues(on=NCCL[1 - rank.rank], stream=stream)
        return ranks

    assert found(job(stream=1)) == [("error", "deadlock", [0, 1])]
    assert found(job(stream=2)) == []


def test_queued_calls_that_were_both_issued_before_the_first_wait_can_finish():
    ranks = world(2)
    for rank in ranks:
        rank.queues(on=NCCL[rank.rank], awaited_after=2).queues(on=NCCL[1 - rank.rank])
    assert found(ranks) == []


def late(ago=100.0):
    ranks = world(3)
    ranks[0].waits(ago=ago), ranks[1].waits(ago=ago)
    ranks[2].stacks = facts.Stacks(NOW, (facts.Thread("MainThread", site(42)),))
    return ranks


def test_lateness_warns_and_stops_only_at_the_users_limit():
    assert found(late(59)) == []
    assert found(late(), strict=True) == [("warning", "rank-stalled", [2])]
    assert found(late(), timeout=90) == [("error", "rank-stalled", [2])]
    assert "train.py:42" in told(late())


def test_the_warning_is_out_before_the_groups_timeout():
    assert found(late(1500), warn_after=7200) == [("warning", "rank-stalled", [2])]


def test_a_section_replaces_the_limits_and_its_time_does_not_count_later():
    ranks = late()
    ranks[2].sections = facts.Sections((facts.Section("validation", 1000.0),))
    assert found(ranks, timeout=90) == []
    ranks[2].sections = facts.Sections((), NOW - 1)
    assert found(ranks, timeout=90) == []


def test_time_spent_suspended_does_not_count():
    ranks = late()
    for rank in ranks:
        rank.awake_since = NOW - 1
    assert found(ranks, timeout=90) == []


def test_a_stopped_rank_is_frozen_unless_all_are():
    ranks = late()
    ranks[2].process = view.STOPPED
    assert found(ranks) == [("warning", "rank-frozen", [2])]
    ranks[0].process = ranks[1].process = view.STOPPED
    assert found(ranks) == []


def test_a_rank_without_a_record_is_never_blamed():
    assert found(late()[:2]) == [("warning", "rank-stalled", [])]


@pytest.mark.parametrize(("earlier", "advises"), [(0, True), (3000, False)])
def test_the_transport_gets_set_up_advice_only_on_its_first_call(earlier, advises):
    ranks = world(2)
    for rank in ranks:
        rank.positions[NCCL[0].key] = earlier
        rank.queues(on=NCCL[0], ago=100)
    assert found(ranks) == [("warning", "transport-stalled", [])]
    assert ("NCCL_P2P_DISABLE" in told(ranks)) == advises


def test_the_transports_clock_starts_at_the_last_arrival_and_the_last_completion():
    first, second = world(2)
    assert found([first.waits(ago=100), second.waits(ago=1)]) == []
    ranks = [rank.queues(on=NCCL[0], ago=100) for rank in world(2)]
    ranks[0].progress_at = ranks[1].progress_at = NOW - 1
    assert found(ranks) == []


def test_the_rank_that_nccls_watchdog_aborts_is_only_the_waiter():
    first, second = world(2)
    first.queues(on=NCCL[0], ago=1900).dies("SIGABRT")
    (verdict,) = verdicts([first, second])
    assert (verdict.finding.code, verdict.finding.culprit_ranks, verdict.is_error) == (
        "rank-stalled",
        [1],
        True,
    )


def test_a_silent_host_matters_only_while_someone_waits_for_it():
    first, second = world(2)
    silence = {"silent": [view.Silence([second], 30.0)]}
    assert found([first], silence) == []
    assert found([first.waits(ago=20)], silence, strict=True) == [
        ("warning", "node-unreachable", [1])
    ]
    assert found([first], silence, timeout=15) == [("error", "node-unreachable", [1])]
    first.calls[0].state = view.FAILED
    first.raises("RuntimeError", "reset", from_backend=True)
    assert found([first], silence) == [("error", "node-unreachable", [1])]


def test_a_cycle_through_a_host_that_may_be_free_is_lateness():
    first, second = world(2)
    ranks = [first.waits(ago=100), second.queues(on=NCCL[0], ago=100)]
    assert found(ranks) == [("warning", "deadlock", [0, 1])]
    assert found(ranks, timeout=30) == [("error", "deadlock", [0, 1])]


def test_calls_that_were_still_queued_when_the_script_ended_are_no_fault():
    ranks = [rank.queues(on=NCCL[0]).queues(on=NCCL[0]) for rank in world(2)]
    ranks[1].calls[0].state = view.DONE
    assert found([rank.exits() for rank in ranks]) == []


def test_a_listening_thread_is_not_waiting_while_its_rank_works():
    first, second = world(2)
    first.receives(1, ago=500, flags=view.SIDE_THREAD)
    assert found([first, second], timeout=90) == [("error", "rank-stalled", [1])]
    assert found([first.call(), second.call()], timeout=90) == []
