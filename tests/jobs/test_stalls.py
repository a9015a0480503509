"""Late and frozen ranks. The tests wait for events, never for a time."""

import os
import signal

from support.jobs import PROGRAMS

HERE = PROGRAMS / "stalls"

LIMITS = ["--warn-after=1", "--timeout=4"]


def test_a_late_rank_gets_one_warning_and_a_line_when_it_recovers(jobs):
    job = jobs.start(HERE / "late_until_told.py", flags=["--warn-after=3"])
    job.wait_for("warning[rank-stalled]")
    (jobs.folder / "go").touch()
    job.wait_for("rank 1 recovered")
    (jobs.folder / "end").touch()
    job.wait().warning("rank-stalled", [1])


def test_a_stuck_worker_is_shown_and_the_timeout_stops_the_job(jobs):
    finding = jobs.run(HERE / "stuck_worker.py", flags=LIMITS).verdict(
        "rank-stalled", [1], "DataLoader"
    )
    assert any("worker" in stack.title for stack in finding.stacks)


def test_a_rank_that_holds_the_gil_is_shown(jobs):
    job = jobs.run(HERE / "holds_the_gil.py", mode="api", env={"DDPGUARD_TIMEOUT": 4})
    job.verdict("rank-stalled", [1], "GIL")


def test_a_stopped_rank_is_frozen(jobs):
    jobs.run(HERE / "stops_itself.py", flags=["--timeout=4"]).verdict("rank-frozen", [0])


def test_the_groups_own_timeout_is_blamed_on_the_absent_rank(jobs):
    job = jobs.run(HERE / "group_times_out.py")
    job.verdict("rank-stalled", [1], "torch's timeout")


def test_a_section_has_its_own_limit(jobs):
    jobs.run(HERE / "section_overruns.py").verdict("rank-stalled", [0], "'validation'")


def test_time_spent_suspended_does_not_count(jobs):
    job = jobs.start(
        HERE / "waits_for_rank_1.py", flags=["--timeout=4"], start_new_session=True
    ).wait_for("waiting")
    os.killpg(job.process.pid, signal.SIGSTOP)
    (jobs.folder / "go").touch()
    jobs.command(["sleep", "5"]).wait()
    os.killpg(job.process.pid, signal.SIGCONT)
    job.wait().assert_healthy()
