"""The verdicts hold on a backend whose calls return before they complete."""

from support.jobs import PROGRAMS
from support.versions import needs_torch

pytestmark = needs_torch(2, 3)
START = """
        from support.queued_backend import link, synchronize
        rank = start("queued")
"""


def test_running_ahead_is_healthy(jobs):
    jobs.run_healthy(
        START
        + """
        other = dist.new_group()
        total = torch.ones(1)
        if rank == 1:
            time.sleep(1.5)
        for _ in range(30):
            dist.all_reduce(total)
            dist.broadcast(total, 0, group=other)
        synchronize()
        result(total)
        dist.barrier()
        """
    )


def test_a_mismatch_cites_the_call_and_not_the_line_that_blocks(jobs):
    jobs.run(
        START
        + """
        if rank == 2:
            dist.broadcast(torch.ones(1), 0)  # here
        for _ in range(50):
            dist.all_reduce(torch.ones(1))
        synchronize()
        """,
        3,
    ).verdict("collective-mismatch", [2], "broadcast")


def test_groups_used_in_opposite_orders_deadlock(jobs):
    jobs.run(
        START
        + """
        groups = [dist.new_group(), dist.new_group()]
        dist.all_reduce(torch.ones(1), group=groups[rank])  # here
        dist.all_reduce(torch.ones(1), group=groups[1 - rank])
        synchronize()
        """
    ).verdict("deadlock", [0, 1])


def test_the_absent_rank_is_found(jobs):
    jobs.run(
        START
        + """
        if rank == 1:
            time.sleep(999)  # here
        dist.all_reduce(torch.ones(1))
        synchronize()
        """,
        flags=["--timeout=3"],
    ).verdict("rank-stalled", [1])


def test_a_first_call_that_never_completes_gets_advice_on_the_transport(jobs):
    jobs.run(
        START
        + """
        link.clear()
        dist.all_reduce(torch.ones(1))  # here
        synchronize()
        """,
        flags=["--timeout=3"],
    ).verdict("transport-stalled", [], "NCCL_P2P_DISABLE", "IOMMU")


def test_a_backend_whose_work_has_only_wait(jobs):
    jobs.run(PROGRAMS / "nccl_like/plain_work.py", flags=["--timeout=2"]).assert_healthy()


def test_a_batch_whose_first_message_blocks_is_no_deadlock(jobs):
    jobs.run(PROGRAMS / "nccl_like/first_batch.py").assert_healthy()


@needs_torch(2, 13)
def test_the_members_of_a_split_group_are_compared(jobs):
    job = jobs.run(PROGRAMS / "nccl_like/split.py", env={"TEST_VARIANT": "mismatch"})
    job.verdict("collective-mismatch")


@needs_torch(2, 13)
def test_a_rank_that_is_absent_from_a_split_is_found(jobs):
    options = {"flags": ["--timeout=3"], "env": {"TEST_VARIANT": "absent"}}
    jobs.run(PROGRAMS / "nccl_like/split.py", **options).verdict("rank-stalled", [1], "split_group")
