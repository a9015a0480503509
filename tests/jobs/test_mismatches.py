"""Ranks that disagree, in real processes."""

import pytest
from support.versions import needs_torch


@pytest.mark.parametrize("mode", ["run", "api"])
def test_a_call_on_one_rank_is_blamed_on_that_rank(jobs, mode):
    job = jobs.run(
        """
        rank = start()
        model, optimizer = build()
        for i in range(20):
            loss = step(model, optimizer)
            if rank == 0 and i == 5:
                dist.all_reduce(loss)  # here
        """,
        3,
        mode,
    )
    job.verdict("collective-mismatch", [0], "DDP's backward", "if rank == 0 and i == 5", "step 6")
    assert job.output.count("error[") == 1


@pytest.mark.parametrize("mode", ["run", "api"])
def test_wrong_numbers_in_the_last_call_fail_the_job(jobs, mode):
    job = jobs.run(
        """
        rank = start()
        dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM)  # here
        """,
        3,
        mode,
    )
    job.verdict("collective-mismatch", [1], "MAX", "SUM")


def test_a_silent_mismatch_is_found_behind_many_later_calls(jobs):
    jobs.run(
        """
        rank = start()
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32))  # here
        for _ in range(300):
            dist.all_reduce(torch.ones(1))
        """
    ).verdict("collective-mismatch", [0, 1], "int32", "cannot tell")


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("collective-mismatch", "dist.all_reduce(torch.ones(1), OPS[rank == 1], rare)"),
        ("values-differ", "ddpguard.assert_same(is_second=rank == 1)"),
        ("rank-died", "rank == 1 and os.kill(os.getpid(), signal.SIGKILL)"),
        ("deadlock", "rank == 1 and dist.all_reduce(torch.ones(1), group=rare)"),
    ],
)
def test_a_fault_is_found_after_the_job_has_run_for_a_while(jobs, code, fault):
    jobs.run(
        f"""
        import ddpguard, itertools
        rank, OPS = start(), (dist.ReduceOp.SUM, dist.ReduceOp.MAX)
        rare = dist.new_group()
        for number in itertools.count():
            time.sleep(0.02)
            dist.all_reduce(torch.ones(1))
            if number == 200:
                {fault}
        """,
        3,
    ).verdict(code, [1])


def test_a_message_that_does_not_fit_is_a_mismatch(jobs):
    jobs.run(
        """
        if start() == 0:
            dist.send(torch.ones(8), 1)
        else:
            dist.recv(torch.empty(4), 0)  # here
        dist.barrier()
        """
    ).verdict("collective-mismatch", None, "float32[8]", "float32[4]")


def test_evaluating_through_the_wrapper_names_the_buffers(jobs):
    jobs.run(
        """
        rank = start()
        model, optimizer = build(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        for _ in range(3):
            step(model, optimizer)
        if rank == 0:
            with torch.no_grad():
                model(torch.randn(4, 4))  # here
        dist.barrier()
        """
    ).verdict("collective-mismatch", [0], "buffers", "model.module")


def test_the_layer_that_made_the_call_is_named_among_like_layers(jobs):
    jobs.run(
        """
        class Sync(nn.Module):
            def forward(self, x):
                if not getattr(self, "is_empty", False):
                    dist.all_reduce(x.detach().sum())  # here
                return x

        rank = start()
        model, optimizer = build(nn.Sequential(nn.Linear(4, 4), Sync(), Sync(), Sync()))
        step(model, optimizer)
        model.module[3].is_empty = rank == 1
        step(model, optimizer)
        """,
        3,
    ).verdict("collective-mismatch", [1], "3 (Sync)")


@pytest.mark.parametrize("ending", ["dist.barrier()", "dist.destroy_process_group()", "pass"])
def test_fewer_batches_are_uneven_steps(jobs, ending):
    jobs.run(
        f"""
        rank = start()
        model, optimizer = build()
        for _ in range(4 if rank == 1 else 6):
            step(model, optimizer)  # here
        {ending}
        """,
        3,
    ).verdict("uneven-steps", [1], "rank 1: 4", "ranks 0, 2: 5")


def test_a_last_call_that_the_others_never_make_is_the_callers_fault(jobs):
    jobs.run(
        """
        rank = start()
        dist.barrier()
        if rank == 0:
            dist.all_reduce(torch.ones(1))  # here
        """,
        3,
    ).verdict("collective-mismatch", [0], "if rank == 0")


def test_a_skipped_backward_pass_is_named(jobs):
    jobs.run(
        """
        rank = start()
        model, optimizer = build()
        for i in range(9):
            loss = model(torch.randn(4, 4)).sum()
            if not (rank == 1 and i == 4):
                loss.backward()
            dist.all_reduce(loss.detach())  # here
        """
    ).verdict("collective-mismatch", [1], "skipped the backward pass of step 5")


@pytest.mark.parametrize(("who", "culprits"), [("rank == 1", [1]), ("True", None)])
def test_unused_parameters_are_named(jobs, who, culprits):
    jobs.run(
        f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.main, self.extra = nn.Linear(4, 1), nn.Linear(4, 1)

            def forward(self, x):
                return self.main(x) + (0 if {who} and i >= 2 else self.extra(x))

        rank = start()
        model, optimizer = build(Net())
        for i in range(6):
            step(model, optimizer)  # here
        """
    ).verdict("unused-parameters", culprits, "extra.weight", "extra.bias", "find_unused_parameters")


@pytest.mark.parametrize(
    ("change", "mention"),
    [
        ("layers.append(('head', nn.Linear(4, 4)))", "head.weight"),
        ("layers.reverse()", "order"),
        ("layers[0][1].register_buffer('mean', torch.ones(3))", "a.mean"),
    ],
)
def test_different_models_are_named(jobs, change, mention):
    jobs.run(
        f"""
        from collections import OrderedDict
        rank = start()
        layers = [("a", nn.Linear(4, 4)), ("b", nn.Linear(4, 4))]
        if rank == 2:
            {change}
        step(*build(nn.Sequential(OrderedDict(layers))))  # here
        """,
        3,
    ).verdict("model-mismatch", [2], mention)


def test_a_group_that_one_member_does_not_create(jobs):
    jobs.run(
        """
        if start() == 0:
            dist.new_group([0, 1])  # here
        dist.barrier()
        """
    ).verdict("group-mismatch", None, "new_group")


def test_groups_with_different_members(jobs):
    jobs.run(
        """
        rank = start()
        group = dist.new_group([1, 2] if rank == 2 else [0, 1])  # here
        dist.all_reduce(torch.ones(1), group=group)
        dist.barrier()
        """,
        3,
    ).verdict("group-mismatch", [2])


def test_a_deadlock_is_found_after_slow_steps(jobs):
    jobs.run(
        """
        rank = start()
        model, optimizer = build()
        for _ in range(8):
            time.sleep(0.6)
            step(model, optimizer)
        dist.recv(torch.ones(1), 1 - rank)  # here
        """
    ).verdict("deadlock", [0, 1])


def test_a_cycle_through_a_message_and_a_collective(jobs):
    jobs.run(
        """
        if start() == 0:
            dist.recv(torch.empty(1), 1)  # here
        dist.barrier()
        """,
        3,
    ).verdict("deadlock", [0], "`recv`", "`barrier`")


@needs_torch(2, 4)
def test_functional_collectives_are_seen(jobs):
    jobs.run(
        """
        from torch.distributed import _functional_collectives as functional
        rank = start()
        total = functional.all_reduce(torch.ones(2), "max" if rank == 2 else "sum", dist.group.WORLD)  # here
        total.tolist()
        """,
        3,
    ).verdict("collective-mismatch", [2], "MAX")


def test_an_all_to_all_with_equal_splits_needs_equal_sizes(jobs):
    jobs.run(
        """
        size = 6 if start() == 1 else 3
        dist.all_to_all_single(torch.empty(size), torch.ones(size))  # here
        dist.barrier()
        """,
        3,
    ).verdict("collective-mismatch", [1], "float32[6]")
