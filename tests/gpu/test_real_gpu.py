"""Each of these needs one real GPU."""

import pytest
from support.jobs import DDPGUARD, PROGRAMS

HERE = PROGRAMS / "gpu"

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_on_nccl(jobs, ranks):
    jobs.run_healthy(HERE / "trains.py", ranks, env={"TEST_VARIANT": "nccl"})


def test_two_gloo_ranks_may_share_a_gpu(jobs):
    jobs.run_healthy(HERE / "trains.py", env={"TEST_VARIANT": "gloo"})


def test_calls_that_rightly_differ_on_nccl(jobs):
    jobs.run_healthy(HERE / "calls_that_differ.py")


def test_two_nccl_ranks_on_one_gpu(jobs):
    job = jobs.run(HERE / "shares_a_gpu.py", env={"CUDA_VISIBLE_DEVICES": 0})
    job.verdict("too-few-devices", [0, 1], "share one", "local rank")


def test_a_mismatch_on_nccl(jobs):
    jobs.run(HERE / "call_on_one_rank.py").verdict("collective-mismatch", [0])


def test_the_absent_rank_is_named_before_the_watchdog_aborts(jobs):
    job = jobs.run(HERE / "absent_rank.py", env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100})
    job.verdict("rank-stalled", [1])
    assert job.output.index("warning[rank-stalled]") < job.output.index("Watchdog caught")


def test_a_killed_rank_on_nccl(jobs):
    jobs.run(HERE / "killed_rank.py").verdict("rank-died", [1])


@pytest.mark.parametrize("mode", ["run", "api"])
def test_fork_after_cuda(jobs, mode):
    job = jobs.run(HERE / "forks_after_cuda.py", mode=mode, launcher="python")
    job.verdict("cuda-before-fork", [0], "spawn")


def test_the_guard_does_not_start_cuda(jobs):
    jobs.run_healthy(HERE / "leaves_cuda_alone.py", 1)


def test_graph_capture_while_the_guard_polls_a_queued_call(jobs):
    jobs.run_healthy(HERE / "captures_a_graph.py", 1)


def test_no_synchronisation_is_added(jobs):
    jobs.run(HERE / "runs_ahead.py", 1).assert_healthy()


def test_running_out_of_memory_lists_the_gpus(jobs):
    job = jobs.run(HERE / "out_of_memory.py")
    job.verdict("rank-raised", [1], "OutOfMemoryError", "GPU 0", "in use")


def test_the_doctor_uses_nccl(jobs):
    job = jobs.command([*DDPGUARD, "doctor"]).wait()
    assert job.status == 0 and "pass  all-reduce     nccl" in job.output


def test_silent_failures_on_nccl(jobs):
    job = jobs.run(HERE / "four_silent_failures.py")
    assert {finding.code: finding.culprit_ranks for finding in job.report().findings} == {
        "duplicate-data": [0, 1],
        "replicas-diverged": [0, 1],
        "straggler": [1],
        "non-finite": [1],
    }
    assert "came in with the input" in job.output


def test_a_nan_late_in_the_job_on_nccl(jobs):
    jobs.run(HERE / "late_nan.py").warning("non-finite", [1], "step 34", "came in with the input")


def test_assert_same_on_cuda_tensors(jobs):
    jobs.run(HERE / "values_differ.py").verdict("values-differ", [0, 1], "`table`", "mean 1")
