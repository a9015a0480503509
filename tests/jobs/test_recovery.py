"""Jobs that recover by themselves are left to do so, and keep their exit status."""

import pytest
from support.jobs import PROGRAMS
from support.versions import needs_torch

HERE = PROGRAMS / "recovery"


@pytest.mark.parametrize(
    ("variant", "code"),
    [("killed", "rank-died"), ("raises", "rank-raised"), ("exits", "rank-exited")],
)
def test_survivors_regroup(jobs, variant, code):
    job = jobs.run(HERE / "survivors_regroup.py", 3, env={"TEST_VARIANT": variant})
    assert len(job.results) == 2 and "error[" not in job.output
    assert [(f.severity, f.code, f.culprit_ranks) for f in job.report().findings] == [
        ("warning", code, [2])
    ]
    assert f"the script handled `{code}`" in job.output
    assert job.status == (variant != "exits")  # the launcher's own, for its lost rank


@pytest.mark.parametrize("mode", ["run", "api"])
def test_a_restart_in_the_same_process(jobs, mode):
    job = jobs.run(HERE / "restarts_in_process.py", mode=mode)
    assert len(job.assert_recovered("rank-raised").results) == 2


def test_a_deadlock_that_times_out_and_is_caught(jobs):
    job = jobs.run(HERE / "short_timeout.py", env={"TEST_VARIANT": "caught"})
    job.warning("deadlock", [0, 1], "may catch this and recover")


def test_a_deadlock_that_times_out_and_ends_the_job(jobs):
    job = jobs.run(HERE / "short_timeout.py", env={"TEST_VARIANT": "uncaught"})
    job.verdict("deadlock", [0, 1])
    assert job.output.index("warning[deadlock]") < job.output.index("error[deadlock]")


def test_a_caught_refusal_of_ddps(jobs):
    jobs.run(HERE / "ddp_refuses.py").assert_recovered("model-mismatch")


@needs_torch(2, 10)
def test_a_shrunk_group_is_healthy(jobs):
    job = jobs.run(HERE / "shrinks.py", 3, env={"TEST_VARIANT": "healthy"})
    assert len(job.assert_healthy().results) == 2


@needs_torch(2, 10)
def test_a_shrunk_group_is_still_guarded(jobs):
    job = jobs.run(HERE / "shrinks.py", 3, env={"TEST_VARIANT": "then_mismatch"})
    job.verdict("collective-mismatch")


def test_a_restart_by_exec(jobs):
    job = jobs.run(HERE / "restarts_by_exec.py")
    assert (job.status, len(job.results)) == (0, 2) and "error[" not in job.output
