"""Processes that are not this job's ranks are never taken for them."""

import subprocess
import sys

import pytest
from support.jobs import DDPGUARD, PROGRAMS
from support.ports import free_port

HERE = PROGRAMS / "other_jobs"


def test_teams_that_share_a_store(jobs):
    job = jobs.run(HERE / "teams.py", 4, env={"TEST_VARIANT": "healthy"})
    assert len(job.assert_healthy().results) == 4


def test_only_the_team_that_is_wrong_is_stopped(jobs):
    job = jobs.run(HERE / "teams.py", 4, env={"TEST_VARIANT": "one_is_wrong"})
    job.verdict("collective-mismatch")
    assert len(job.results) == 2


def test_a_server_that_the_trainer_kills(jobs):
    job = jobs.run(HERE / "kills_its_server.py").assert_healthy()
    assert [rank.state for rank in job.report().ranks] == ["ended", "ended"]


def test_a_group_that_spans_two_jobs(jobs):
    job = jobs.run(HERE / "weight_sync.py").assert_healthy()
    assert any("outside this job" in line for line in job.report().unchecked)


def in_containers(jobs, variant):
    """One for each rank, with its own pids, and with the host's /tmp and network."""
    container = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make pid namespaces")
    script, port = jobs.write(HERE / "takes_turns.py"), free_port()
    command = [*container, *DDPGUARD, "run", "--", sys.executable, script]
    place = {"WORLD_SIZE": 2, "MASTER_PORT": port, "TEST_VARIANT": variant}
    started = [jobs.command(command, {**place, "RANK": rank}, script) for rank in range(2)]
    return [job.wait() for job in started]


@pytest.mark.slow
def test_one_container_for_each_rank(jobs):
    for job in in_containers(jobs, "healthy"):
        assert len(job.assert_healthy().report().ranks) == 2


@pytest.mark.slow
def test_a_fault_is_found_across_containers(jobs):
    for job in in_containers(jobs, "then_mismatch"):
        job.verdict("collective-mismatch")


def test_a_parent_that_ends_its_ranks_keeps_its_status(jobs):
    job = jobs.run(HERE / "ends_its_ranks.py", launcher="python")
    assert job.status == 0 and "served" in job.output
