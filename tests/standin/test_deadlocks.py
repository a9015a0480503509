"""NCCL jobs that can never finish, each beside a similar one that is only late."""

import pytest
from support.jobs import PROGRAMS

HERE = PROGRAMS / "nccl"
ONE_ORDER = "in one order on all ranks"


def proven(job, code, culprits, *mentions):
    finding = job.verdict(code, culprits, *mentions)
    assert finding.confidence == "proven"
    return finding


def cites(finding, source):
    return any(source in at.source for at in finding.locations)


@pytest.mark.parametrize("wait", ["device", "stream", "item", "float", "if", "to"])
def test_crossed_groups_with_the_host_waiting_for_its_gpu(jobs, two_ranks, wait):
    job = jobs.run(HERE / "crossed_groups.py", env=two_ranks(TEST_VARIANT=wait))
    finding = proven(job, "deadlock", [0, 1], ONE_ORDER, "waits for its GPU")
    assert cites(finding, "group=first") and not cites(finding, "group=second")


def test_crossed_groups_in_a_backward_hook(jobs, two_ranks):
    job = jobs.run(HERE / "crossed_in_backward.py", env=two_ranks(TEST_VARIANT="crossed"))
    finding = proven(job, "deadlock", [0, 1], ONE_ORDER)
    assert any("reduce_norms" in line for stack in finding.stacks for line in stack.lines)
    assert cites(finding, "backward()")


@pytest.mark.parametrize("join", ["stream", "event"])
def test_crossed_groups_in_side_streams(jobs, two_ranks, join):
    job = jobs.run(HERE / "crossed_streams.py", env=two_ranks(TEST_VARIANT=join))
    proven(job, "deadlock", [0, 1], ONE_ORDER, "queued behind")


@pytest.mark.parametrize(
    ("fault", "culprits", "advice"),
    [
        ("cold", [0, 1], "let one side send first"),
        ("warm", [0, 1], "let one side send first"),
        ("large", [0, 1], "let one side send first"),
        ("half_batched", [0, 1], "batch_isend_irecv on both sides"),
        ("unanswered", [0], "pair every send with a recv"),
        ("unawaited", [0, 1], "even if nothing awaits it"),
    ],
)
def test_calls_that_do_not_meet(jobs, two_ranks, fault, culprits, advice):
    job = jobs.run(HERE / "messages.py", env=two_ranks(TEST_VARIANT=fault))
    proven(job, "deadlock", culprits, advice)


def test_a_large_send_holds_up_the_communicator(jobs, two_ranks):
    job = jobs.run(HERE / "send_across_a_collective.py", env=two_ranks(TEST_VARIANT="large"))
    proven(job, "deadlock", [0], "a communicator's calls in order", "pair every send")


@pytest.mark.standin
def test_a_first_batch_on_some_members(jobs, gpus):
    job = jobs.run(HERE / "first_batch.py", 3, env=gpus(3, TEST_VARIANT="some"))
    finding = proven(job, "deadlock", None, "before the first batch_isend_irecv")
    assert finding.culprit_ranks in ([2], [0, 1, 2])  # ranks 0 and 1 did the same


@pytest.mark.parametrize(
    ("call", "advice"),
    [("new_group", "members or not"), ("split_group", "every rank of the parent group")],
)
def test_a_split_without_the_other_ranks(jobs, two_ranks, call, advice):
    job = jobs.run(HERE / "splits.py", env=two_ranks(TEST_VARIANT=call))
    finding = proven(job, "group-mismatch", [0, 1], f"rank 0 called `{call}`", advice)
    assert "use_local_synchronization" not in finding.fix  # it would hang as well


@pytest.mark.standin
@pytest.mark.parametrize("ranks", [2, 3])
def test_an_object_collective_without_set_device(jobs, gpus, ranks):
    job = jobs.run(HERE / "current_device.py", ranks, env=gpus(ranks, TEST_VARIANT="objects"))
    finding = proven(job, "device-shared", None, "cuda:0", "torch.cuda.set_device")
    assert set(range(1, ranks)) <= set(finding.culprit_ranks)


@pytest.mark.standin
def test_one_rank_moves_to_another_gpu(jobs, gpus):
    job = jobs.run(HERE / "current_device.py", env=gpus(3, TEST_VARIANT="moves"))
    proven(job, "deadlock", [1], "cuda:2", "new communicator")


@pytest.mark.parametrize(
    "program",
    [
        "crossed_groups",
        "crossed_in_backward",
        "crossed_streams",
        "messages",
        "send_across_a_collective",
        "splits",
    ],
)
def test_the_correct_program_with_a_late_rank(jobs, two_ranks, program):
    job = jobs.run(HERE / f"{program}.py", env=two_ranks(TEST_VARIANT="correct"))
    assert job.assert_healthy().results == ["finished"] * 2


@pytest.mark.standin
@pytest.mark.parametrize(("program", "ranks"), [("first_batch", 3), ("current_device", 2)])
def test_the_correct_program_on_more_gpus(jobs, gpus, program, ranks):
    job = jobs.run(HERE / f"{program}.py", ranks, env=gpus(4, TEST_VARIANT="correct"))
    assert job.assert_healthy().results == ["finished"] * ranks
