"""Lightning on two CPU ranks.

python examples/lightning_example.py [--bug log|metric|checkpoint|stop|uneven]
"""

import argparse

import lightning as L
import torch
import torchmetrics

from ddpguard.integrations.lightning import DDPGuardCallback

parser = argparse.ArgumentParser()
parser.add_argument("--bug", choices=["log", "metric", "checkpoint", "stop", "uneven"])
parser.add_argument("--strategy", default="ddp")
parser.add_argument("--devices", type=int, default=2)
args = parser.parse_args()


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.rank)
        for _ in range(4 if args.bug == "uneven" and self.rank == 1 else 6):
            yield torch.randn(8, 4, generator=generator)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
        self.error = torchmetrics.MeanSquaredError()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(Stream(self.global_rank), batch_size=None)

    def training_step(self, batch, index):
        prediction, target = self.net(batch)[:, 0], batch.sum(1)
        self.error.update(prediction, target)
        loss = (prediction - target).pow(2).mean()
        if args.bug == "log" and self.global_rank == 0:
            self.log("extra", loss, sync_dist=True, on_step=False, on_epoch=True)
        self.log("loss", loss, sync_dist=True, on_step=False, on_epoch=True)
        if args.bug == "stop" and self.global_rank == 1 and index == 2:
            self.trainer.should_stop = True
        return loss

    def on_train_epoch_end(self):
        if args.bug != "metric" or self.trainer.is_global_zero:
            self.print(f"epoch {self.current_epoch}: error {self.error.compute():.6f}")
        self.error.reset()
        if args.bug != "checkpoint" or self.trainer.is_global_zero:
            self.trainer.save_checkpoint("last.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    torch.manual_seed(0)
    L.Trainer(
        callbacks=[DDPGuardCallback()],
        accelerator="cpu",
        devices=args.devices,
        strategy=args.strategy,
        max_epochs=2,
        enable_progress_bar=False,
    ).fit(Model())
