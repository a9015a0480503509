"""Long waits on NCCL are put down to the GPU, the host or the link that causes them."""

import socket

import pytest
from support.jobs import PROGRAMS

HERE = PROGRAMS / "nccl"
SOON = ["--warn-after=2", "--timeout=3"]


def lines_of(finding, rank):
    """Return the source of each line that is cited for the rank, by what it was doing there."""
    return {at.doing: at.source for at in finding.locations if rank in at.ranks and not at.caller}


def line_where(finding, rank, doing):
    return next((line for what, line in lines_of(finding, rank).items() if doing in what), "")


def stalled_gpu(job):
    finding = job.verdict("device-stalled", [1], "rank 1 uses GPU", socket.gethostname(), "Xid")
    assert "rank 0 has waited" in finding.summary and "NCCL_P2P_DISABLE" not in job.output
    return finding


@pytest.mark.parametrize("when", ["before-call", "before-wait"])
def test_a_gpu_that_does_not_reach_a_call(jobs, two_ranks, when):
    job = jobs.run(HERE / "stuck_gpu.py", flags=SOON, env=two_ranks(TEST_VARIANT=when))
    finding = stalled_gpu(job)
    assert "ReduceOp.MAX" in line_where(finding, 1, "the GPU got to")
    assert line_where(finding, 1, "the GPU has not reached") == "dist.all_reduce(total)"


def test_a_gpu_that_keeps_its_host_from_making_a_call(jobs, two_ranks):
    job = jobs.run(HERE / "stuck_gpu.py", flags=SOON, env=two_ranks(TEST_VARIANT="no-call"))
    assert "ReduceOp.MAX" in line_where(stalled_gpu(job), 1, "the GPU got to")


@pytest.mark.standin
def test_a_gpu_that_is_stuck_under_fsdp(jobs, gpus):
    job = jobs.run(HERE / "parallel_styles.py", flags=SOON, env=gpus(2, TEST_VARIANT="stuck"))
    assert "GPU 1 (Stand-in GPU 1" in " ".join(stalled_gpu(job).evidence)


@pytest.mark.standin  # ranks that share a real GPU take turns on it
def test_gpus_that_are_equally_busy(jobs, gpus):
    job = jobs.run(HERE / "busy_gpus.py", flags=["--warn-after=2"], env=gpus(2))
    assert job.assert_healthy().results == ["finished"] * 2


@pytest.mark.standin
def test_a_cut_link(jobs, gpus):
    job = jobs.run(HERE / "cut_link.py", flags=SOON, env=gpus(2))
    job.verdict("transport-stalled", [], "every member's GPU has reached the call", "failed link")


def test_a_rank_that_sleeps_in_a_backward_hook(jobs, two_ranks):
    job = jobs.run(HERE / "asleep_in_backward.py", flags=SOON, env=two_ranks())
    assert "time.sleep(999)" in line_where(job.verdict("rank-stalled", [1]), 1, "is here")


def test_a_shortened_timeout_blames_the_late_rank(jobs, two_ranks):
    env = two_ranks(TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=100)
    job = jobs.run(HERE / "shortened_timeout.py", env=env)
    job.verdict("rank-stalled", [1], "rank 0, which only waited")
    assert "Watchdog caught" in job.output


@pytest.mark.standin
def test_any_accelerator_is_followed(jobs, gpus):
    program = HERE / "other_accelerator.py"
    stalled_gpu(jobs.run(program, flags=SOON, env=gpus(2, TEST_VARIANT="stuck")))
    jobs.run(program, env=gpus(2, TEST_VARIANT="slow")).assert_healthy()


@pytest.mark.standin
def test_a_barrier_on_a_wrongly_guessed_gpu_gets_advice_that_mends_it(jobs, gpus):
    program = HERE / "guessed_barrier.py"
    job = jobs.run(program, flags=["--timeout=5"], env=gpus(4, TEST_VARIANT="wrong"))
    job.verdict("rank-stalled", [1], "guess", "device_id=")
    jobs.run(program, env=gpus(4, TEST_VARIANT="told")).assert_healthy()


@pytest.mark.standin
@pytest.mark.parametrize(
    ("variant", "code", "culprits"),
    [("future", "rank-stalled", [1]), ("gloo", "deadlock", [0, 1]), ("exit", "deadlock", [0, 1])],
)
def test_waits_that_no_event_shows(jobs, gpus, variant, code, culprits):
    env = gpus(2, TEST_VARIANT=variant)
    jobs.run(HERE / "unseen_waits.py", flags=["--timeout=5"], env=env).verdict(code, culprits)
