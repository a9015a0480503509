"""Cause is told from effect across ranks, and only a log that proves it gives `proven`."""

import pytest
from support.logs import CLOSED, GLOO_TIMEOUT, steps, torchrun, traceback, watchdog

KEY_ERROR = "KeyError: 'label'"
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"


def test_the_rank_that_torchrun_calls_the_root_cause_is_named_a_waiter(explain):
    (finding,) = explain(watchdog(0) + torchrun(0, -6, 2))["findings"]
    assert (finding["code"], finding["culprit_ranks"]) == ("rank-stalled", [1])
    assert any("rank 0" in note and "waiter" in note for note in finding["evidence"])


@pytest.mark.parametrize(
    ("log", "code", "culprits"),
    [
        (watchdog(0) + watchdog(1) + watchdog(3), "rank-stalled", [2]),
        (watchdog(3) + torchrun(3, -6, 8), "rank-stalled", []),
        (watchdog(0) + watchdog(1) + watchdog(2), "rank-stalled", []),
        (watchdog(2) + watchdog(3) + torchrun(0, -6, 2, first_rank=2), "rank-stalled", []),
        (watchdog(0, op="BROADCAST") + watchdog(1) + watchdog(2), "collective-mismatch", [0]),
        (watchdog(0) + watchdog(1) + watchdog(2, elements=8), "collective-mismatch", [2]),
        (watchdog(0, op="BROADCAST") + watchdog(1), "collective-mismatch", []),
        ("".join(watchdog(r, 500 + (r == 2)) for r in range(4)), "collective-mismatch", [2]),
        (
            watchdog(0, op="SEND") + watchdog(1, op="RECV") + watchdog(3, op="RECV"),
            "rank-stalled",
            [2],
        ),
        (
            watchdog(0, op="ALLGATHER") + watchdog(1, op="ALLGATHER", elements=8),
            "transport-stalled",
            [],
        ),
        (
            watchdog(0) + watchdog(2, op="BROADCAST", member=0) + watchdog(3, member=1),
            "rank-stalled",
            [1],
        ),
        (watchdog(0, 501, "BROADCAST") + watchdog(0) + watchdog(1), "transport-stalled", []),
        (
            watchdog(0)
            + torchrun(0, -6, 4)
            + "[rank2]: [PG 0 Rank 2] Last enqueued NCCL work: 499, last completed NCCL work: 499.",
            "rank-stalled",
            [2],
        ),
        (traceback(GLOO_TIMEOUT, 0) + traceback(CLOSED, 1), "rank-stalled", [1]),
        (
            traceback(GLOO_TIMEOUT, 0) + traceback(GLOO_TIMEOUT, 1, "dist.barrier()", 50),
            "collective-mismatch",
            [],
        ),
        ("".join(traceback(GLOO_TIMEOUT, rank, "dist.recv(x)") for rank in (0, 1)), "deadlock", []),
        (watchdog(0) + traceback("ValueError: later", 0) + torchrun(0, 1, 2), "rank-stalled", [1]),
        (watchdog(0) + torchrun(0, -9, 2), "rank-stalled", [1]),
    ],
    ids=lambda value: value if len(value) < 30 and isinstance(value, str) else "",
)
def test_timeouts_are_compared_across_ranks_and_never_prove(verdict, log, code, culprits):
    assert verdict(log) == (code, "likely", culprits)


@pytest.mark.parametrize(("number", "advice"), [(1, "NCCL_P2P_DISABLE"), (900, "failed link")])
def test_a_first_call_that_hangs_everywhere_gets_other_advice_than_a_later_one(
    explain, number, advice
):
    (finding,) = explain(watchdog(0, number) + watchdog(1, number))["findings"]
    assert finding["code"] == "transport-stalled"
    assert advice in finding["fix"]


def test_an_exception_comes_before_the_connection_errors_that_it_causes(explain):
    log = traceback(CLOSED, 0) + traceback(KEY_ERROR, 1, "read(batch)", 33) + torchrun(1, 1, 2)
    (finding,) = explain(log)["findings"]
    assert (finding["summary"], finding["confidence"]) == (f"rank 1 raised {KEY_ERROR}", "proven")
    place = finding["locations"][0]
    assert (place["ranks"], place["file"], place["line"], place["source"]) == (
        [1],
        "/app/train.py",
        33,
        "read(batch)",
    )
    assert finding["evidence"][0] == f"job.log:16: {KEY_ERROR}"


@pytest.mark.parametrize(
    "log",
    [
        traceback(KEY_ERROR, 1),
        traceback(KEY_ERROR) + torchrun(1, 1, 2),
        traceback(KEY_ERROR, 1) + torchrun(0, -9, 2),
        traceback(KEY_ERROR, 1) + traceback("ValueError: other", 0) + torchrun(1, 1, 2),
        traceback("RuntimeError: the store said something new", 1) + torchrun(1, 1, 2),
        traceback(KEY_ERROR, 1) + watchdog(0),
    ],
    ids=["no launcher", "no rank", "a death too", "two faults", "communication", "then a timeout"],
)
def test_an_exception_is_only_likely_where_the_log_leaves_doubt(verdict, log):
    assert verdict(log) == ("rank-raised", "likely", [1])


@pytest.mark.parametrize(
    "name", ["StopIteration", "queue.Empty", "app.Boom: no data", "AssertionError"]
)
def test_an_exception_of_any_name_is_found(explain, name):
    assert explain(traceback(name, 1))["findings"][0]["summary"] == f"rank 1 raised {name}"


def test_clean_up_that_fails_does_not_hide_the_exception(explain):
    (finding,) = explain(traceback(KEY_ERROR) + HANDLING + traceback(CLOSED))["findings"]
    assert KEY_ERROR in finding["summary"]


def test_a_wrapper_does_not_hide_a_known_exception(verdict):
    log = (
        traceback("RuntimeError: CUDA error: invalid device ordinal")
        + HANDLING
        + traceback("app.SetupError: failed")
    )
    assert verdict(log) == ("too-few-devices", "likely", [])


def test_a_loader_workers_own_line_is_the_location(explain):
    inner = traceback(KEY_ERROR, source="row['label']", line=7)
    log = (
        traceback("KeyError: Caught KeyError in DataLoader worker process 0.") + f"Original {inner}"
    )
    (finding,) = explain(log)["findings"]
    assert finding["locations"][0]["line"] == 7


def test_a_handled_exception_is_not_blamed_for_a_later_death(verdict):
    assert verdict(traceback("OSError: bad sample") + steps() + torchrun(1, -9, 2))[::2] == (
        "rank-died",
        [1],
    )


def test_a_signal_is_the_cause_of_the_connection_errors_before_it(verdict):
    assert verdict(traceback(CLOSED, 4) + torchrun(1, -11, 2, first_rank=4)) == (
        "rank-died",
        "proven",
        [5],
    )


def test_an_abort_proves_nothing(verdict):
    assert verdict(torchrun(1, -6, 2)) == ("rank-died", "likely", [1])


def test_a_kill_by_the_launcher_is_an_effect(explain):
    killed = "rank : 0 (local_rank: 0)\n exitcode : -9 (pid: 100)\n"
    (finding,) = explain(traceback(KEY_ERROR, 1) + torchrun(1, 1, 2) + killed)["findings"]
    assert (finding["code"], finding["confidence"]) == ("rank-raised", "proven")


def test_the_rank_without_a_connection_error_is_the_one_that_left(verdict):
    log = traceback(CLOSED, 1) + traceback(CLOSED, 2)
    assert verdict(log + torchrun(2, 1, 3)) == ("rank-exited", "likely", [0])
    assert verdict(log) == ("rank-died", "likely", [0])
    assert verdict(traceback(CLOSED, 3)) == ("rank-died", "likely", [])


def test_an_interruption_is_a_note_and_what_follows_is_its_effect(explain):
    log = "*** JOB 1 ON a CANCELLED AT 2031-05-04T10:22:31 DUE TO TIME LIMIT ***\n"
    result = explain(log + traceback(CLOSED, 0) + torchrun(1, -9, 2))
    assert result["findings"] == []
    assert "TIME LIMIT" in result["notes"][0]


def test_ranks_that_print_one_device_share_it_and_ignore_local_rank(explain):
    failure = traceback("RuntimeError: CUDA error: out of memory", inside="_apply") + torchrun(
        1, 1, 3
    )
    shared, ignored = explain("".join(f"rank {r}, device_ids=[0]\n" for r in range(3)) + failure)[
        "findings"
    ]
    assert (shared["code"], shared["culprit_ranks"], ignored["code"]) == (
        "device-shared",
        [0, 1, 2],
        "local-rank-ignored",
    )
    assert len(explain(failure.replace("args.local_rank", ""))["findings"]) == 1


def test_a_lone_process_shares_no_device(verdict):
    assert (
        verdict(traceback("RuntimeError: CUDA error: out of memory", inside="_apply"))[0]
        == "device-memory-low"
    )


def test_skipped_set_up_under_torchrun_points_at_the_flag(verdict):
    log = traceback("ValueError: Default process group has not been initialized") + torchrun(
        0, 1, 2
    )
    assert verdict(log)[:2] == ("local-rank-ignored", "likely")


@pytest.mark.parametrize(
    ("key", "count", "code"),
    [(1, 3, "rank-missing"), (1, 8, "world-size-mismatch"), (2, 3, "group-mismatch")],
)
def test_the_store_barriers_numbers_choose_the_code(verdict, key, count, code):
    message = f"RuntimeError: Timed out initializing process group in store based barrier on rank: 0, for key: store_based_barrier_key:{key} (world_size=4, worker_count={count}, timeout=0:30:00)"
    assert verdict(traceback(message))[0] == code


def test_a_set_up_error_is_proven_only_if_the_process_ended_of_it(verdict):
    log = traceback("RuntimeError: Address already in use")
    assert verdict(log + torchrun(0, 1, 2))[:2] == ("port-in-use", "proven")
    assert verdict(log + torchrun(0, -6, 2))[:2] == ("port-in-use", "likely")
    assert verdict(log)[:2] == ("port-in-use", "likely")
