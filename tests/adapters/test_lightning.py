import pytest

pytest.importorskip("lightning")

PROGRAM = """
import {package} as L
{guard}

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, batch):
        return self.net(batch).pow(2).mean()

    def training_step(self, batch):
        {fault}
        return self(batch)

    def validation_step(self, batch):
        self.log("score", self(batch), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

def trainer(epochs):
    callbacks = [*guards, L.callbacks.EarlyStopping("score"), L.callbacks.ModelCheckpoint("saved", monitor="score", save_last=True)]
    return L.Trainer(callbacks=callbacks, accelerator="cpu", devices=2, strategy="{strategy}", max_epochs=epochs, enable_progress_bar=False)

if __name__ == "__main__":
    torch.manual_seed(0)
    data = torch.utils.data.DataLoader(torch.randn(32, 4), 4)
    model, first = Model(), trainer(2)
    first.fit(model, data, data)
    first.validate(model, data)
    first.test(model, data)
    first.predict(model, data, return_predictions=False)
    trainer(3).fit(model, data, data, ckpt_path="saved/last.ckpt")
    assert b"DDPGuard" not in open("saved/last.ckpt", "rb").read()
"""
CALLBACK = "from ddpguard.integrations.lightning import DDPGuardCallback; guards = [DDPGuardCallback()] if __name__ == '__main__' else []"
ONE_RANK_LOGS = (
    "self.global_rank or self.global_step < 5 or self.log('extra', 1.0, sync_dist=True)  # here"
)


def program(package="lightning.pytorch", strategy="ddp", guard=CALLBACK, fault="pass"):
    return PROGRAM.format(package=package, strategy=strategy, guard=guard, fault=fault)


def test_results_are_those_without_the_guard(example):
    example("lightning", torchrun=False).assert_results_are_unchanged("--strategy=ddp_fork")


@pytest.mark.parametrize(
    ("bug", "code", "culprits", "mentions", "line"),
    [
        ("log", "collective-mismatch", [0], ["'extra'", "rank_zero_only=True"], 'self.log("extra"'),
        (
            "metric",
            "collective-mismatch",
            [0],
            ["error.compute()", "MeanSquaredError", "on_train_epoch_end"],
            "error.compute()",
        ),
        (
            "checkpoint",
            "collective-mismatch",
            [0],
            ["trainer.save_checkpoint", "is_global_zero"],
            "save_checkpoint",
        ),
        ("stop", "uneven-steps", [1], ["should_stop", "reduce_boolean_decision"], ""),
        ("uneven", "uneven-steps", [1], ["ran out", "limit_train_batches", "epoch 0"], ""),
    ],
)
def test_classic_faults(example, bug, code, culprits, mentions, line):
    job = example("lightning", torchrun=False).run("--strategy=ddp_fork", f"--bug={bug}")
    finding = job.verdict(code, culprits, *mentions)
    assert any(line in location.source for location in finding.locations)


def test_all_stages_in_turn_and_a_resume(jobs):
    jobs.run(program(), launcher="python", mode="bare").assert_healthy()


def test_one_device(example):
    job = example("lightning", torchrun=False).run("--strategy=auto", "--devices=1")
    assert job.status == 0 and "epoch 1" in job.output and "ddpguard:" not in job.output


def test_spawn_with_the_other_package_and_the_trainers_logger(jobs):
    source = program("pytorch_lightning", "ddp_spawn", fault=ONE_RANK_LOGS)
    source = source.replace(
        "self.log('extra', 1.0, sync_dist=True)", "self.trainer.save_checkpoint('x')"
    )
    job = jobs.run(source, launcher="python", mode="bare")
    job.verdict("collective-mismatch", None, "save_checkpoint", "training_step", "step 6 (epoch 1)")
    assert (
        "ddpguard/collective-mismatch"
        in (jobs.folder / "lightning_logs/version_0/metrics.csv").read_text()
    )


def test_run_adds_the_same_context_under_torchrun(jobs):
    job = jobs.run(program(guard="guards = []", fault=ONE_RANK_LOGS), launcher="run")
    job.verdict("collective-mismatch", None, "self.log('extra', sync_dist=True)", "epoch 1")


def test_fabric(jobs):
    jobs.run(
        """
        import ddpguard, lightning
        ddpguard.install()
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        model = fabric.setup(nn.Linear(4, 1))
        for i in range(5):
            fabric.backward(model(torch.ones(4)).sum())
            if fabric.is_global_zero and i == 2:
                fabric.save("saved", {"model": model})  # here
        """,
        launcher="python",
        mode="bare",
    ).verdict("collective-mismatch", [0], "fabric.save")


def test_a_rank_of_lightnings_own_launcher_that_raises_before_set_up(jobs):
    source = "assert os.environ.get('LOCAL_RANK') != '1', 'no data'  # here\n" + program(
        guard="guards = []"
    )
    jobs.run(source, launcher="python").verdict("rank-raised", [1], "no data")
