"""Ranks that raise, die or leave, in real processes."""

import pytest
from support.jobs import PROGRAMS

HERE = PROGRAMS / "endings"


@pytest.mark.parametrize(
    "cleanup",
    ["finally_pass", "finally_barrier", "finally_destroy", "except_exit", "except_destroy"],
)
def test_an_exception_is_found_whatever_cleans_up(jobs, cleanup):
    job = jobs.run(HERE / "cleans_up.py", 3, env={"TEST_VARIANT": cleanup})
    job.verdict("rank-raised", [1], "KeyError: 'label'")


def test_an_exception_is_found_while_a_thread_keeps_the_process_alive(jobs):
    job = jobs.run(
        HERE / "ends_in_training.py", mode="api", env={"TEST_VARIANT": "raises_beside_a_thread"}
    )
    job.verdict("rank-raised", [1], "ZeroDivisionError")


@pytest.mark.parametrize("mode", ["run", "api"])
def test_a_crash_gives_its_signal_and_line(jobs, mode):
    job = jobs.run(HERE / "ends_in_training.py", mode=mode, env={"TEST_VARIANT": "crashes"})
    job.verdict("rank-died", [1], "SIGSEGV")


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGABRT"])
def test_a_signal_to_one_rank(jobs, name):
    job = jobs.run(HERE / "ends_in_training.py", 3, env={"TEST_VARIANT": name})
    job.verdict("rank-died", [1], name)


@pytest.mark.parametrize("call", ["exit_0", "exit_3", "os_exit_0"])
def test_an_early_exit_gives_its_line(jobs, call):
    job = jobs.run(HERE / "ends_in_training.py", env={"TEST_VARIANT": call})
    job.verdict("rank-exited", [1], "exited with status")


def test_an_error_in_a_loader_worker_cites_the_data_set(jobs):
    jobs.run(HERE / "worker_raises.py").verdict("rank-raised", [1], "OSError: bad file 4")


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_torchs_own_launcher(jobs, method):
    job = jobs.run(HERE / "start_processes.py", launcher="python", env={"TEST_VARIANT": method})
    job.verdict("rank-raised", [1], "no labels")


def test_plain_multiprocessing_fails_though_its_parent_exits_with_zero(jobs):
    job = jobs.run(HERE / "plain_multiprocessing.py", launcher="python")
    job.verdict("rank-raised", [1], "no labels")


def test_an_elastic_restart_that_finishes_exits_with_zero(jobs):
    job = jobs.run(HERE / "elastic_restart.py", launcher="run --max_restarts=1")
    assert job.status == 0
    assert [finding.code for finding in job.report().findings] == ["collective-mismatch"]
