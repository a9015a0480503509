"""The checks beside compilers, scalers and frameworks; `--strict`; and `assert_same`."""

import pytest
from support.versions import needs_torch

import ddpguard


def codes(job):
    return sorted((finding.code, finding.culprit_ranks) for finding in job.report().findings)


@needs_torch(2, 3)
def test_under_compile_and_mixed_precision_only_the_real_fault_is_found(jobs):
    source = """
        from torch._dynamo.utils import counters

        class Net(nn.Linear):
            def forward(self, batch):
                return super().forward(batch) * 2

        @torch.compile(backend="eager")
        def both_passes(batch):
            with torch.autocast("cpu", torch.float16):
                loss = model(batch).float().pow(2).mean()
            scaler.scale(loss).backward()

        rank = start()
        model, optimizer = build(torch.compile(Net(4, 1), backend="eager"))
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
        for number in range(50):
            batch = torch.randn(4, 4)
            batch[0, 0] = float("inf") if (rank, number) == (0, 12) else 0
            optimizer.param_groups[0]["lr"] = 0.05 if rank and number > 20 else 0.01
            optimizer.zero_grad()
            both_passes(batch)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2**16 and counters["stats"]["unique_graphs"]
        breaks = sum(counters["graph_break"].values())
        say(f"{counters['stats']} {breaks}")
        result(torch.tensor([counters["stats"]["unique_graphs"], breaks]), *model.parameters())
        dist.barrier()
    """
    bare, job = jobs.run(source, mode="bare"), jobs.run(source)
    job.warning("replicas-diverged", [0, 1], "0.05")
    assert job.results == bare.results != []


def test_strict_stops_the_job(jobs):
    jobs.run(
        """
        start()
        model, optimizer = build()
        torch.manual_seed(0)
        while True:
            step(model, optimizer)  # here
        """,
        flags=["--strict"],
    ).verdict("duplicate-data", [0, 1])


def test_lightning_with_accumulation_and_bfloat16(jobs):
    pytest.importorskip("lightning")
    job = jobs.run(
        """
        import lightning as L

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(4, 1)

            def training_step(self, batch, index):
                return self.net(batch["x"]).sum() / float((self.global_rank, index) != (1, 20))

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        torch.manual_seed(0)
        data = torch.utils.data.DataLoader([{"x": x} for x in torch.randn(96, 4)], 4)
        L.Trainer(
            accelerator="cpu", devices=2, strategy="ddp_fork", precision="bf16-mixed", max_epochs=1,
            accumulate_grad_batches=2, use_distributed_sampler=False, enable_progress_bar=False,
        ).fit(Model(), data)
        """,
        launcher="python",
    )
    assert codes(job) == [("duplicate-data", [0, 1]), ("non-finite", [1])]
    assert "loss of step 21" in job.output and job.status == 0


def test_accelerate_with_a_scheduler_on_the_main_process(jobs):
    pytest.importorskip("accelerate")
    jobs.run(
        """
        from accelerate import Accelerator
        accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=2), nn.Linear(4, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
        model, optimizer, loader = accelerator.prepare(net, optimizer, torch.utils.data.DataLoader(torch.randn(96, 4), 4))
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).pow(2).mean())  # here
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.is_main_process:
                schedule.step()
        accelerator.end_training()
        """
    ).warning("replicas-diverged", [0, 1], "lr is 0.05 on rank 0, 0.1 on rank 1")


def test_assert_same_shows_who_differs_and_how_and_stops_the_job(jobs):
    jobs.run(
        """
        import argparse, ddpguard
        rank = int(os.environ["RANK"])
        table = torch.ones(3, 2)
        table[1, 1] += rank == 1
        config = argparse.Namespace(depth=2, optimizer={"lr": 0.2 if rank == 1 else 0.1}, table=table)
        ddpguard.assert_same(seed=0, config=config)  # here
        start()
        while True:
            dist.barrier()
        """,
        3,
        "bare",
    ).verdict(
        "values-differ",
        [1],
        "config.optimizer['lr'] is 0.2 on rank 1, 0.1 on ranks 0, 2",
        "config.table is float32[3, 2] with mean 1.1667",
    )


def test_assert_same_needs_a_value():
    with pytest.raises(TypeError, match="keyword"):
        ddpguard.assert_same()
