"""Correct programs that look wrong stay quiet, and compute what they do without the guard."""

import pytest
from support.jobs import PROGRAMS
from support.versions import needs_torch

HERE = PROGRAMS / "healthy"


@pytest.mark.parametrize("mode", ["run", "api"])
def test_ways_of_using_ddp(jobs, mode):
    jobs.run_healthy(HERE / "ways_of_using_ddp.py", mode=mode)


def test_calls_that_rightly_differ(jobs):
    jobs.run_healthy(HERE / "calls_that_differ.py", 3)


def test_a_cycle_that_another_thread_breaks(jobs):
    jobs.run_healthy(HERE / "sends_from_a_thread.py")


def test_a_second_group_after_the_first_and_a_backend_that_falls_back(jobs):
    job = jobs.run_healthy(HERE / "sets_up_twice.py")
    assert [rank.collectives for rank in job.report().ranks] == [4, 4]


@pytest.mark.slow
@needs_torch(2, 6)
def test_sharding_and_compiling(jobs):
    jobs.run_healthy(HERE / "shards_and_compiles.py")


@pytest.mark.slow
def test_the_record_is_bounded(jobs):
    job = jobs.run(HERE / "many_calls.py").assert_healthy()
    assert [rank.collectives for rank in job.report().ranks] == [9000, 9000]
    files = list((jobs.folder / "ddpguard-runs").glob("*/attempt-1/rank-0.*"))
    assert 0 < sum(file.stat().st_size for file in files) < 4 << 20
    assert {file.stat().st_mode & 0o077 for file in files} == {0}


def test_an_exit_that_is_caught_and_an_interrupt_that_is_survived(jobs):
    jobs.run(HERE / "survives_an_interrupt.py", launcher="run").assert_healthy()


def test_a_helper_process_that_fails_is_not_a_rank(jobs):
    jobs.run(HERE / "helper_fails.py").assert_healthy()
