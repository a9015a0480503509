import pytest
from support.records import BARRIER, NOW, Rank, found, site, told, verdicts, world

from ddpguard._model import facts, view


def test_connection_errors_and_sigterm_are_effects():
    ranks = world(3)
    ranks[0].call(state=view.FAILED).raises("RuntimeError", "reset", ago=4.5, from_backend=True)
    ranks[1].raises("KeyError")
    ranks[2].dies("SIGTERM", ago=3.9)
    assert found(ranks) == [("error", "rank-raised", [1])]


def test_a_connection_error_of_the_scripts_own_is_a_cause():
    first, second = world(2)
    first.raises("ConnectionResetError", "Connection reset by peer")
    assert verdicts([first, second.waits()])[0].finding.confidence == "proven"


def test_ranks_that_raise_alike_are_folded():
    assert "ranks 0-3 raised ValueError: bad" in told([rank.raises() for rank in world(4)])


def test_the_out_of_memory_killer_is_named():
    first, second = world(2)
    first.dies("SIGKILL", out_of_memory="oom_kill in memory.events")
    assert "out-of-memory killer" in told([first, second.waits()])


def test_survivors_are_stopped_only_if_they_wait():
    first, second = world(2)
    first.dies("SIGSEGV")
    assert verdicts([first, second.waits()])[0].stops
    second.calls[-1].state = view.FAILED
    (verdict,) = verdicts([first, second.raises("RuntimeError", from_backend=True)])
    assert verdict.is_error and not verdict.stops


@pytest.mark.parametrize("signal", ["SIGTERM", "SIGKILL"])
def test_nobody_is_blamed_when_all_are_ended_together(signal):
    ranks = [rank.dies(signal, ago=4 + rank.rank / 100) for rank in world(4)]
    ranks[0].waits()
    assert found(ranks) == []


def test_nobody_is_blamed_for_ctrl_c_or_for_leaving_from_a_signal_handler():
    first, second = world(2)
    second.call(state=view.FAILED).raises("RuntimeError", ago=3.9, from_backend=True)
    assert found([first.raises("KeyboardInterrupt"), second]) == []
    first.status.uncaught, first.status.exit = None, facts.Exit(NOW - 4, 0, site(3), on_signal=True)
    assert found([first, second]) == []


def test_a_rank_may_leave_after_the_last_call_but_not_before():
    ranks = [rank.call() for rank in world(3)]
    ranks[1].exits(at=site(30, (29, "if is_done")))
    assert found(ranks) == []
    ranks[0].waits(), ranks[2].waits()
    assert found(ranks) == [("error", "rank-exited", [1])]


def test_a_listening_thread_may_outlast_its_peer():
    first, second = world(2)
    assert found([first.exits(), second.receives(0, view.FAILED, flags=view.SIDE_THREAD)]) == []


def test_a_failing_exit_is_the_cause_when_the_launcher_then_ends_the_others():
    first, second = world(2)
    assert found([first.exits(3), second.dies("SIGTERM", ago=3.9)]) == [
        ("error", "rank-exited", [0])
    ]
    assert found([rank.exits(3) for rank in world(2)]) == []


def test_killing_a_rank_that_is_no_longer_needed_is_a_warning():
    first, second = world(2)
    assert found([first.exits(), second.dies("SIGKILL", ago=2)]) == [("warning", "rank-died", [1])]


def test_an_ignored_fault_does_not_come_back_as_its_effects():
    first, second = world(2)
    assert found([first.raises(), second.waits()], ignore=("rank-raised",)) == []


def test_an_exit_handler_may_take_its_time():
    first, second = world(2)
    first.status.exit = facts.Exit(NOW - 30)
    assert found([first, second.waits(ago=30)]) == []


def test_an_elastic_agent_that_ends_its_ranks_first_is_not_blamed_until_the_rest_are_stranded():
    def job(ago):
        ranks = [Rank(n, 4, TORCHELASTIC_RUN_ID="a", LOCAL_WORLD_SIZE="2") for n in range(4)]
        return [
            rank.dies("SIGTERM", ago) if rank.rank < 2 else rank.waits(ago=ago) for rank in ranks
        ]

    assert found(job(5)) == []
    assert found(job(90)) == [("error", "rank-died", [0, 1])]


def test_a_call_from_a_sigterm_handler_is_part_of_a_preemption():
    first, second = world(2)
    assert found([first.waits(BARRIER, at=facts.CallSite(on_sigterm=True)), second.waits()]) == []


def test_clean_up_that_nobody_waits_for_is_not_stopped():
    (rank,) = world(1)
    rank.status.uncaught = facts.Raised("ValueError", at=NOW - 60)
    assert not verdicts([rank])[0].stops


def handles_sigterm(rank, ago):
    handler = facts.CallSite(site(30).frames, on_sigterm=True)
    return rank.waits(view.Signature("broadcast", "int32", 1, root=0), at=handler, ago=ago)


def test_a_launchers_sigterm_does_not_hide_the_mismatch_that_led_to_it():
    first, second = world(2)
    first.waits().dies("SIGABRT", ago=3)
    handles_sigterm(second.waits(view.Signature("all_reduce", "int64", 1, "SUM")), ago=3.1)
    assert found([first, second]) == [("error", "collective-mismatch", [0, 1])]


@pytest.mark.parametrize("signal", ["SIGSEGV", "SIGKILL"])
def test_a_launchers_sigterm_does_not_hide_the_death_that_led_to_it(signal):
    first, second = world(2)
    first.call().dies(signal, ago=3)
    handles_sigterm(second.call(), ago=3.1)
    assert found([first, second]) == [("error", "rank-died", [0])]


@pytest.mark.parametrize(("signal", "ago"), [("SIGABRT", 4), ("SIGKILL", 1)])
def test_a_death_that_follows_a_schedulers_sigterm_is_no_fault(signal, ago):
    first, second = world(2)
    first.waits().dies(signal, ago=ago)
    handles_sigterm(second, ago=4)
    assert found([first, second]) == []
