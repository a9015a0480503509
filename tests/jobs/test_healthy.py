"""Correct programs that look wrong stay quiet, and compute what they do without the guard."""

import pytest
from support.versions import needs_torch


@pytest.mark.parametrize("mode", ["run", "api"])
def test_ways_of_using_ddp(jobs, mode):
    jobs.run_healthy(
        """
        import contextlib, copy, io
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
        from torch.utils.checkpoint import checkpoint

        class Net(nn.Module):
            def __init__(self, skips=False, reentrant=None):
                super().__init__()
                self.a, self.norm, self.b = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
                self.skips, self.reentrant = skips, reentrant

            def forward(self, x):
                x = self.norm(self.a(x))
                if self.reentrant is not None:
                    return checkpoint(self.b, x, use_reentrant=self.reentrant)
                return x if self.skips else self.b(x)

        rank = start()
        hooked = build(Net())
        hooked[0].register_comm_hook(None, default_hooks.allreduce_hook)
        variants = [
            build(Net()),
            hooked,
            build(Net(skips=rank == 1), find_unused_parameters=True),
            build(Net(reentrant=True)),
            build(Net(reentrant=False)),
            build(Net(), gradient_as_bucket_view=True, bucket_cap_mb=0.0001),
        ]
        for model, optimizer in variants:
            for i in range(4):
                with model.no_sync() if i == 1 else contextlib.nullcontext():
                    step(model, optimizer)
            with model.join():
                for _ in range(1 + 2 * rank):
                    step(model, optimizer)
            result(*model.parameters())
        static, optimizer = build(Net(skips=True), static_graph=True)
        for _ in range(4):
            step(static, optimizer)

        first, second = build(nn.Linear(4, 4))[0], build(nn.Linear(4, 1, bias=False))[0]
        for _ in range(200):
            second(first(torch.randn(2, 4))).sum().backward()
        (first(torch.ones(4)) + first(torch.zeros(4))).sum().backward()
        torch.autograd.backward([first(torch.ones(4)).sum(), second(torch.ones(4)).sum()])
        halves = first(torch.ones(4)).view(2, 2).sum(1).unbind()
        halves[1].register_hook(lambda gradient: None if gradient is None else gradient * 3)
        halves[1].backward(retain_graph=True)
        with first.no_sync():
            (first(torch.ones(4)).sum() + halves[0]).backward()
        critic = build(nn.Linear(4, 1))[0].requires_grad_(False)
        critic(first(torch.ones(4))).sum().backward()
        saved = io.BytesIO()
        torch.save(first, saved)
        assert b"ddpguard" not in saved.getvalue()
        result(*static.parameters(), first.module.weight.grad, torch.rand(1))
        """,
        mode=mode,
    )


def test_calls_that_rightly_differ(jobs):
    jobs.run_healthy(
        """
        rank = start()
        if rank:
            dist.barrier()
        if not rank:
            dist.barrier()
        total = torch.ones([2, 3] if rank else [6])
        dist.all_reduce(total)
        objects = [None] * 3
        dist.all_gather_object(objects, "x" * 100 * rank)
        received = torch.empty(6)
        dist.all_to_all_single(received, torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)
        try:
            if rank == 1:
                dist.all_gather([torch.empty(1)], torch.ones(1))  # torch refuses it
            dist.all_reduce(total)
        except (RuntimeError, ValueError):
            dist.all_reduce(total)
        if rank == 0:
            for _ in range(2):
                dist.recv(torch.empty(8))
        else:
            dist.send(torch.ones(4), 0)
        dist.monitored_barrier()
        groups = [dist.new_group([n, (n + 1) % 3]) for n in range(3)]
        works = [dist.all_reduce(torch.ones(1), group=groups[rank - n], async_op=True) for n in (0, 1)]
        [work.wait() for work in works]
        dist.barrier()
        result(total, received)
        if rank == 0:
            time.sleep(1.5)  # the others have left
        """,
        3,
    )


def test_a_cycle_that_another_thread_breaks(jobs):
    jobs.run_healthy(
        """
        rank = start()
        sender = threading.Timer(2, dist.send, (torch.ones(1), 1 - rank))
        sender.start()
        received = torch.empty(1)
        dist.recv(received, 1 - rank)
        sender.join()
        result(received)
        dist.barrier()
        """
    )


def test_a_second_group_after_the_first_and_a_backend_that_falls_back(jobs):
    job = jobs.run_healthy(
        """
        for name in ("first", "second"):
            place = dict(init_method=f"file://{os.getcwd()}/{name}{os.getppid()}", world_size=2, rank=int(os.environ["RANK"]))
            try:
                start("no-such-backend", **place)
            except (AssertionError, RuntimeError, ValueError):
                start(**place)
            total = torch.ones(1)
            dist.all_reduce(total)
            result(total)
            dist.barrier()
            dist.destroy_process_group()
        """
    )
    assert [rank.collectives for rank in job.report().ranks] == [4, 4]


@needs_torch(2, 6)
def test_sharding_and_compiling(jobs):
    jobs.run_healthy(
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch._dynamo.utils import counters

        @torch.compile(fullgraph=True, backend="aot_eager")
        def total(x):
            y = x * 2
            dist.all_reduce(y)
            return y

        rank = start()
        result(total(torch.ones(2)), total(torch.zeros(2)))
        model, optimizer = build()
        compiled = torch.compile(model, backend="aot_eager")
        for _ in range(4):
            step(compiled, optimizer)
        result(torch.tensor([counters["stats"]["unique_graphs"], len(counters["graph_break"])]))
        torch.manual_seed(0)
        sharded = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.SGD(sharded.parameters(), lr=0.1)
        for _ in range(3):
            step(sharded, optimizer)
        result(*model.parameters(), sharded.weight.full_tensor())
        dist.destroy_process_group()
        """
    )


def test_the_record_is_bounded(jobs):
    job = jobs.run(
        """
        start()
        for size in range(9000):
            dist.all_reduce(torch.ones(size % 5000))
        """
    ).assert_healthy()
    assert [rank.collectives for rank in job.report().ranks] == [9000, 9000]
    files = list((jobs.folder / "ddpguard-runs").glob("*/attempt-1/rank-0.*"))
    assert 0 < sum(file.stat().st_size for file in files) < 4 << 20
    assert {file.stat().st_mode & 0o077 for file in files} == {0}


def test_an_exit_that_is_caught_and_an_interrupt_that_is_survived(jobs):
    jobs.run(
        """
        import ddpguard
        rank = start()
        try:
            try:
                int("x")
            except ValueError:
                sys.exit(2)
        except SystemExit:
            pass

        def preempt(*_):
            raise RuntimeError("preempted")

        signal.signal(signal.SIGUSR1, preempt)
        work = dist.barrier(async_op=True) if rank == 0 else None
        try:
            if rank == 0:
                signal_file(f"{os.getpid()}.pid")
                work.wait()
                time.sleep(999)
        except RuntimeError:
            pass
        if rank == 1:
            import glob
            while not glob.glob("*.pid"):
                time.sleep(0.02)
            os.kill(int(glob.glob("*.pid")[0][:-4]), signal.SIGUSR1)
            dist.barrier()
        dist.all_reduce(torch.ones(1))
        """,
        launcher="run",
    ).assert_healthy()


def test_a_helper_process_that_fails_is_not_a_rank(jobs):
    jobs.run(
        """
        import subprocess
        start()
        dist.barrier()
        assert subprocess.run([sys.executable, "-c", "import torch; 1 / 0"], capture_output=True).returncode
        """,
    ).assert_healthy()
