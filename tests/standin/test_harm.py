"""The guard survives a GPU's faults, and its own use of the GPU costs the script nothing."""

import pytest
from support.jobs import PROGRAMS

HERE = PROGRAMS / "nccl"

pytestmark = pytest.mark.standin


@pytest.mark.parametrize(
    ("fault", "message"), [("broken", "illegal memory access"), ("elsewhere", "not on device")]
)
def test_a_call_that_fails_by_the_ranks_own_fault(jobs, gpus, fault, message):
    job = jobs.run(HERE / "own_fault.py", env=gpus(3, TEST_VARIANT=fault))
    job.verdict("rank-raised", [1], message)
    assert "is off" not in job.output
    assert [rank.guard for rank in job.report().ranks] == ["on", "on"]


def test_python_runs_while_a_query_is_held_up(jobs, gpus):
    job = jobs.run(HERE / "held_queries.py", env=gpus(2))
    assert job.assert_healthy().results == ["finished"] * 2


def test_a_capture_that_any_query_would_spoil(jobs, gpus):
    job = jobs.run(HERE / "captures_beside_calls.py", env=gpus(2, STANDIN_STRICT_CAPTURE=1))
    assert job.assert_healthy().results == ["finished"] * 2


def test_no_context_is_started_on_another_gpu(jobs, gpus):
    job = jobs.run(HERE / "keeps_to_its_gpu.py", env=gpus(3))
    assert job.assert_healthy().results == ["rank_0_on_0", "rank_1_on_1"]
