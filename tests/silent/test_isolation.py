"""The checks of training leave the script alone, and a fault in one leaves the others alone."""

from support.jobs import PROGRAMS
from support.versions import needs_torch

HERE = PROGRAMS / "silent"


def test_a_fault_turns_off_one_check_on_one_rank_and_causes_no_finding(jobs):
    job = jobs.run(HERE / "breaks_checks.py", 3)
    job.warning("duplicate-data", [0, 1, 2])
    assert all(f"rank {n} lists {count}" in job.output for n, count in enumerate([0, 1, 7]))
    assert "turned itself off" not in job.output


def test_a_fault_in_posting_leaves_the_rest_of_the_guard_on(jobs):
    job = jobs.run(HERE / "breaks_posting.py")
    job.verdict("collective-mismatch")
    assert job.output.count("the checking for silent failures is off") >= 1


def test_what_is_skipped_by_design_is_listed(jobs):
    job = jobs.run(HERE / "exceeds_the_limits.py")
    listed = next(line for line in job.output.splitlines() if line.startswith("LISTED"))
    assert "latest 4 DDP wrappers" in listed and "'name32' is not checked" in listed


@needs_torch(2, 1)
def test_the_scripts_modes_generators_and_tensors_are_left_alone(jobs):
    bare, job = jobs.run(HERE / "own_modes.py", mode="bare"), jobs.run(HERE / "own_modes.py")
    assert job.results == bare.results != []
    assert job.report().findings == [] and "is off" not in job.output


def test_weights_that_are_averaged_late_are_seen_to_be_equal(jobs):
    job = jobs.run(HERE / "averages_late.py")
    assert len(job.results) == 2 and len(set(job.results)) == 1
