"""Ranks that disagree, in real processes."""

import pytest
from support.jobs import PROGRAMS
from support.versions import needs_torch

HERE = PROGRAMS / "mismatches"


@pytest.mark.parametrize("mode", ["run", "api"])
def test_a_call_on_one_rank_is_blamed_on_that_rank(jobs, mode):
    job = jobs.run(HERE / "call_on_one_rank.py", 3, mode)
    job.verdict("collective-mismatch", [0], "DDP's backward", "if rank == 0 and i == 5", "step 6")
    assert job.output.count("error[") == 1


@pytest.mark.parametrize("mode", ["run", "api"])
def test_wrong_numbers_in_the_last_call_fail_the_job(jobs, mode):
    job = jobs.run(HERE / "last_call_differs.py", 3, mode)
    job.verdict("collective-mismatch", [1], "MAX", "SUM")


def test_a_silent_mismatch_is_found_behind_many_later_calls(jobs):
    job = jobs.run(HERE / "dtypes_differ.py")
    job.verdict("collective-mismatch", [0, 1], "int32", "cannot tell")


@pytest.mark.slow
@pytest.mark.parametrize("code", ["collective-mismatch", "values-differ", "rank-died", "deadlock"])
def test_a_fault_is_found_after_the_job_has_run_for_a_while(jobs, code):
    jobs.run(HERE / "late_fault.py", 3, env={"TEST_VARIANT": code}).verdict(code, [1])


def test_a_message_that_does_not_fit_is_a_mismatch(jobs):
    job = jobs.run(HERE / "message_too_long.py")
    job.verdict("collective-mismatch", None, "float32[8]", "float32[4]")


def test_a_last_call_that_the_others_never_make_is_the_callers_fault(jobs):
    jobs.run(HERE / "extra_last_call.py", 3).verdict("collective-mismatch", [0], "if rank == 0")


def test_a_group_that_one_member_does_not_create(jobs):
    jobs.run(HERE / "group_on_one_rank.py").verdict("group-mismatch", None, "new_group")


def test_groups_with_different_members(jobs):
    jobs.run(HERE / "members_differ.py", 3).verdict("group-mismatch", [2])


@pytest.mark.slow
def test_a_deadlock_is_found_after_slow_steps(jobs):
    jobs.run(HERE / "deadlock_after_slow_steps.py").verdict("deadlock", [0, 1])


def test_a_cycle_through_a_message_and_a_collective(jobs):
    jobs.run(HERE / "receive_against_barrier.py", 3).verdict("deadlock", [0], "`recv`", "`barrier`")


@needs_torch(2, 4)
def test_functional_collectives_are_seen(jobs):
    jobs.run(HERE / "functional_ops_differ.py", 3).verdict("collective-mismatch", [2], "MAX")


def test_an_all_to_all_with_equal_splits_needs_equal_sizes(jobs):
    job = jobs.run(HERE / "all_to_all_sizes_differ.py", 3)
    job.verdict("collective-mismatch", [1], "float32[6]")
