"""A long wait on NCCL is blamed on a host, a GPU or the network, whichever holds it up."""

import pytest
from support.records import (
    BARRIER,
    NOW,
    Rank,
    channel,
    communicator,
    found,
    gpu_world,
    site,
    told,
    verdicts,
)

from ddpguard._model import view
from ddpguard._model.view import BLOCKED, DONE, OPEN

PAIR = communicator([0, 1], "1")
SIDE, THREAD = 2, 99
LARGE = 1 << 20
GPU_1 = [("warning", "device-stalled", [1])]
HOST_1 = [("warning", "rank-stalled", [1])]
TRANSPORT = [("warning", "transport-stalled", [])]


def with_stuck_gpu(ago=100.0):
    return [rank.launches(has_begun=rank.rank != 1, ago=ago, at=site(11)) for rank in gpu_world(3)]


def test_a_gpu_that_has_not_reached_a_call_is_named_with_the_lines_around_it():
    ranks = with_stuck_gpu()
    ranks[1].sees(1).launches(has_begun=False, at=site(12))
    ranks[1].status.device_error = "an illegal memory access"
    assert found(ranks) == GPU_1
    own = [each for each in verdicts(ranks)[0].finding.locations if each.ranks == [1]]
    assert [each.line for each in own] == [10, 11, 12]
    for words in ("ranks 0, 2 have waited", "GPU-0abcdef", "illegal memory", "between those lines"):
        assert words in told(ranks)
    assert found(with_stuck_gpu(ago=30.0)) == []


def test_a_gpu_that_has_reached_no_call_has_one_line():
    ranks = [Rank(n, 2, PAIR).launches(has_begun=n == 0) for n in range(2)]
    assert found(ranks) == GPU_1
    assert "before that line" in told(ranks) and "those lines" not in told(ranks)


def test_the_gpu_is_blamed_and_not_the_ranks_that_the_watchdog_aborts():
    ranks = with_stuck_gpu(ago=605.0)
    ranks[0].dies("SIGABRT")
    assert found(ranks) == [("error", "device-stalled", [1])]
    assert "ended rank 0, which only waited" in told(ranks)
    ranks[0].calls[-1].at = NOW - 100
    assert found(ranks)[0][1:] == ("rank-died", [0])


def test_the_watchdog_may_abort_the_rank_whose_gpu_is_stuck():
    ranks = with_stuck_gpu(ago=605.0)
    ranks[1].dies("SIGABRT")
    assert found(ranks) == [("error", "device-stalled", [1])]
    assert "only waited" not in told(ranks)


def test_gpus_that_are_all_busy_get_no_warning_but_meet_the_users_timeout():
    ranks = [rank.launches(has_begun=False).synchronizes() for rank in gpu_world(2)]
    assert found(ranks) == []
    assert found(ranks, timeout=90.0) == [("error", "device-stalled", [0, 1])]


def test_a_gpu_that_was_stuck_long_before_the_others_came_is_named():
    first, second = gpu_world(2)
    second.launches_send(0, stream=SIDE, holds_stream=False, ago=400.0).synchronizes(seconds=400.0)
    first.launches_recv(1, state=DONE).launches()
    assert found([first, second]) == GPU_1


@pytest.mark.parametrize(("seconds", "expected"), [(100.0, GPU_1), (1.0, HOST_1)])
def test_a_host_that_has_long_waited_for_its_gpu_is_not_called_late(seconds, expected):
    first, second = gpu_world(2)
    assert found([first.launches(), second.synchronizes(seconds=seconds)]) == expected


def test_a_call_behind_a_stuck_one_on_its_communicator_is_no_wait_for_others():
    first, second = gpu_world(2)
    first.launches().launches(stream=SIDE)
    second.launches(state=OPEN, has_begun=False).launches(stream=SIDE)
    assert found([first, second]) == GPU_1


def test_a_rank_that_synchronizes_on_a_call_that_nothing_awaits_is_a_waiter():
    first, second = gpu_world(2)
    first.launches(state=OPEN).synchronizes()
    assert found([first, second.launches(has_begun=False)]) == GPU_1


def test_a_wait_is_followed_through_a_stream_to_the_late_host():
    first, late, third = ranks = gpu_world(3)
    others = communicator([0, 2], "2")
    first.launches(on=PAIR).launches(on=others, stream=SIDE, has_begun=False)
    third.launches(on=others)
    assert found(ranks) == HOST_1
    assert "ddpguard.section" in told(ranks)
    late.process = view.STOPPED
    assert found(ranks) == [("warning", "rank-frozen", [1])]


def test_a_sleeping_host_is_named_though_it_has_posted_a_receive():
    first, second = gpu_world(2)
    second.launches_recv(0, group=PAIR, stream=SIDE)
    first.waits(on=channel([0, 1], "2"), ago=100.0)
    assert found([first, second]) == HOST_1
    assert "a deadlock if that line waits for the GPU" in told([first, second])


def test_the_network_is_blamed_only_when_every_gpu_has_begun():
    ranks = [rank.launches() for rank in gpu_world(3)]
    assert found(ranks) == TRANSPORT
    for words in ("1 call on this group succeeded", "every member's GPU", "failed link"):
        assert words in told(ranks)
    assert "never ends" not in told(ranks)
    assert found(with_stuck_gpu()) == GPU_1


def test_the_network_is_timed_from_the_last_gpu_to_begin():
    first, second = (rank.launches() for rank in gpu_world(2))
    second.progress_at = NOW - 5
    assert found([first, second]) == []
    second.calls[-1].state = DONE
    assert found([first, second]) == []


def test_a_call_deep_in_a_queue_that_was_not_read_has_not_begun():
    first, second, third = ranks = gpu_world(3)
    first.launches()
    third.launches()
    second.launches(on=PAIR, has_begun=False).launches(has_begun=False).launches(has_begun=False)
    del second.calls[2]
    assert found(ranks) == GPU_1


def test_a_host_that_synchronizes_on_a_stalled_transfer_has_no_stuck_gpu():
    first, second = gpu_world(2)
    first.launches_recv(1, LARGE).launches(BARRIER, state=BLOCKED, awaited_in=THREAD, stream=SIDE)
    second.launches_send(0, LARGE, state=OPEN).synchronizes()
    assert found([first, second]) == TRANSPORT
    assert "first message" in told([first, second])


def test_a_first_call_gets_advice_on_the_set_up():
    ranks = [Rank(n, 2, PAIR).launches(state=BLOCKED) for n in range(2)]
    assert found(ranks) == TRANSPORT
    assert "NCCL_SOCKET_IFNAME" in told(ranks) and "GPU has reached" not in told(ranks)


@pytest.mark.parametrize(("guessed", "fix"), [(True, "`device_id=`"), (False, "NCCL_DEBUG=INFO")])
def test_a_host_that_is_held_inside_nccl_is_named(guessed, fix):
    first, second = (Rank(n, 2, communicator([0, 1], eager=False)) for n in range(2))
    for rank in (first, second) if guessed else ():
        rank.call(BARRIER, ago=200)
    assert found([first.launches(), second.launches(state=BLOCKED)]) == HOST_1
    assert "still handing the call to NCCL" in told([first, second])
    assert fix in told([first, second])


def test_a_host_that_is_held_by_its_gpus_full_queue_is_not_named():
    first, second = gpu_world(2)
    assert found([first.launches(), second.launches(state=BLOCKED, has_begun=False)]) == GPU_1


def test_a_gpu_is_not_blamed_while_its_rank_does_not_report():
    ranks = with_stuck_gpu()
    ranks[1].heartbeat = NOW - 100
    assert found(ranks) == HOST_1
    assert "has not been seen to reach" in told(ranks) and "holds the GIL" in told(ranks)


@pytest.mark.parametrize(("ago", "culprit"), [(70.0, 1), (0.5, 0)])
def test_a_host_that_came_late_to_a_lasting_wait_is_a_waiter(ago, culprit):
    first, _, third = ranks = gpu_world(3)
    third.launches(on=communicator([0, 2], "2"), ago=300.0)
    first.launches(on=PAIR, ago=ago).synchronizes(seconds=ago)
    assert found(ranks) == [("warning", "rank-stalled", [culprit])]
