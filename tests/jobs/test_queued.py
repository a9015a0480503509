"""The verdicts hold on a backend whose calls return before they complete."""

from support.jobs import PROGRAMS
from support.versions import needs_torch

HERE = PROGRAMS / "nccl_like"

pytestmark = needs_torch(2, 3)


def test_running_ahead_is_healthy(jobs):
    jobs.run_healthy(HERE / "runs_ahead.py")


def test_a_mismatch_cites_the_call_and_not_the_line_that_blocks(jobs):
    jobs.run(HERE / "queued_mismatch.py", 3).verdict("collective-mismatch", [2], "broadcast")


def test_groups_used_in_opposite_orders_deadlock(jobs):
    jobs.run(HERE / "opposite_orders.py").verdict("deadlock", [0, 1])


def test_the_absent_rank_is_found(jobs):
    jobs.run(HERE / "absent_rank.py", flags=["--timeout=3"]).verdict("rank-stalled", [1])


def test_a_first_call_that_never_completes_gets_advice_on_the_transport(jobs):
    job = jobs.run(HERE / "dead_link.py", flags=["--timeout=3"])
    job.verdict("transport-stalled", [], "NCCL_P2P_DISABLE", "IOMMU")


def test_a_backend_whose_work_has_only_wait(jobs):
    jobs.run(HERE / "plain_work.py", flags=["--timeout=2"]).assert_healthy()


def test_a_batch_whose_first_message_blocks_is_no_deadlock(jobs):
    jobs.run(HERE / "first_batch.py").assert_healthy()


@needs_torch(2, 13)
def test_the_members_of_a_split_group_are_compared(jobs):
    job = jobs.run(HERE / "split.py", env={"TEST_VARIANT": "mismatch"})
    job.verdict("collective-mismatch")


@needs_torch(2, 13)
def test_a_rank_that_is_absent_from_a_split_is_found(jobs):
    options = {"flags": ["--timeout=3"], "env": {"TEST_VARIANT": "absent"}}
    jobs.run(HERE / "split.py", **options).verdict("rank-stalled", [1], "split_group")
