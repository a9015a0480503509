"""Backward passes of many shapes are recorded, and left as they are."""

import pytest
from support.jobs import PROGRAMS

HERE = PROGRAMS / "backward"


def test_a_job_that_changes_its_habits_stays_quiet_and_unchanged(jobs):
    jobs.run_healthy(HERE / "changes_its_habits.py")


def test_each_call_is_recorded_at_its_own_line(jobs):
    jobs.run(HERE / "second_line.py", 3).verdict("collective-mismatch", [2])


def test_a_timing_that_repeats_by_chance_only_delays_the_record(jobs):
    jobs.run(HERE / "repeated_timing.py").assert_healthy()


@pytest.mark.slow
def test_waits_and_loading_are_timed_late_in_a_job(jobs):
    jobs.run(HERE / "slow_loading_late.py").assert_healthy()


@pytest.mark.slow
def test_a_script_that_begins_to_accumulate_stays_quiet(jobs):
    jobs.run_healthy(HERE / "begins_to_accumulate.py")
