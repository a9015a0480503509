"""Runs each of Lightning's stages and resumes. All variants but `healthy` have a fault."""

import os
from pathlib import Path

import torch
from support.prelude import variant
from torch import nn

if variant() == "raises_first":
    assert os.environ.get("LOCAL_RANK") != "1", "no data"  # here: raises_first

if variant() == "spawns_and_saves":
    import pytorch_lightning as L
else:
    import lightning.pytorch as L

guards = []  # the other variants rely on `ddpguard run`
if variant() in ("healthy", "spawns_and_saves"):
    from ddpguard.integrations.lightning import DDPGuardCallback

    if __name__ == "__main__":
        guards.append(DDPGuardCallback())


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, batch):
        return self.net(batch).pow(2).mean()

    def training_step(self, batch):
        if self.global_rank == 0 and self.global_step >= 5:
            if variant() == "logs":
                self.log("extra", 1.0, sync_dist=True)  # here: logs
            elif variant() == "spawns_and_saves":
                self.trainer.save_checkpoint("x")  # here: spawns_and_saves
        return self(batch)

    def validation_step(self, batch):
        self.log("score", self(batch), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(epochs):
    callbacks = [
        *guards,
        L.callbacks.EarlyStopping("score"),
        L.callbacks.ModelCheckpoint("saved", monitor="score", save_last=True),
    ]
    return L.Trainer(
        callbacks=callbacks,
        accelerator="cpu",
        devices=2,
        strategy="ddp_spawn" if variant() == "spawns_and_saves" else "ddp",
        max_epochs=epochs,
        enable_progress_bar=False,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    data = torch.utils.data.DataLoader(torch.randn(32, 4), 4)
    model, first = Model(), trainer(2)
    first.fit(model, data, data)
    first.validate(model, data)
    first.test(model, data)
    first.predict(model, data, return_predictions=False)
    trainer(3).fit(model, data, data, ckpt_path="saved/last.ckpt")
    assert b"DDPGuard" not in Path("saved/last.ckpt").read_bytes()
