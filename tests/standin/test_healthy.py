"""Correct NCCL jobs whose records look much like those of a fault."""

import pytest
from support.jobs import PROGRAMS
from support.versions import TORCH

HERE = PROGRAMS / "nccl"


def assert_finished(job, ranks=2):
    assert job.assert_healthy().results == ["finished"] * ranks


def test_a_ring_as_the_first_call_of_a_group(jobs, two_ranks):
    env = two_ranks(TEST_VARIANT="ring", STANDIN_INIT_SECONDS=1)
    assert_finished(jobs.run(HERE / "first_batch.py", env=env))


def test_a_receive_that_is_posted_early(jobs, two_ranks):
    assert_finished(jobs.run(HERE / "early_receive.py", env=two_ranks()))


def test_orders_that_may_differ(jobs, two_ranks):
    assert_finished(jobs.run(HERE / "unlike_orders.py", env=two_ranks()))


@pytest.mark.standin
def test_each_rank_creates_only_its_own_half(jobs, gpus):
    env = gpus(4, TEST_VARIANT="own_half", STANDIN_INIT_SECONDS=2.5)
    assert_finished(jobs.run(HERE / "splits.py", 4, env=env), 4)


@pytest.mark.standin
def test_two_gpus_for_each_rank(jobs, gpus):
    assert_finished(jobs.run(HERE / "two_gpus_each.py", env=gpus(4)))


@pytest.mark.standin
def test_ddp_fsdp_and_dtensor_with_a_busy_gpu(jobs, gpus):
    assert_finished(jobs.run(HERE / "parallel_styles.py", 4, env=gpus(4, TEST_VARIANT="late")), 4)


def test_code_with_streams_compiles_as_without_the_guard(jobs, two_ranks):
    bare = jobs.run(HERE / "compiles_streams.py", mode="bare", env=two_ranks())
    job = jobs.run(HERE / "compiles_streams.py", env=two_ranks()).assert_healthy()
    assert job.results == bare.results
    assert {"joins_streams_3", "finished"} <= set(bare.results)


@pytest.mark.skipif(TORCH < (2, 14), reason="the backend got this name in torch 2.14")
def test_unequal_tags_on_the_legacy_backend(jobs, two_ranks):
    assert_finished(jobs.run(HERE / "unequal_tags.py", env=two_ranks()))


def test_a_script_that_aborts_a_hang(jobs, two_ranks):
    job = jobs.run(HERE / "aborts.py", env=two_ranks(TEST_VARIANT="hang"))
    assert job.assert_recovered().results == ["finished"] * 2


def test_a_script_that_outlives_a_peer(jobs, two_ranks):
    job = jobs.run(HERE / "aborts.py", env=two_ranks(TEST_VARIANT="death"))
    assert job.results == ["finished"] and "error[" not in job.output
    findings = [(each.severity, each.code, each.culprit_ranks) for each in job.report().findings]
    assert findings == [("warning", "rank-died", [1])]


def test_a_copy_in_a_stream_that_is_entered_unseen(jobs, two_ranks):
    assert_finished(jobs.run(HERE / "generic_stream.py", env=two_ranks()))
