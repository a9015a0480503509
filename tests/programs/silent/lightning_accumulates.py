"""Trains with Lightning on the same data on all ranks, with one infinite loss."""

import lightning as L
import torch
from torch import nn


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
    accelerator="cpu",
    devices=2,
    strategy="ddp_fork",
    precision="bf16-mixed",
    max_epochs=1,
    accumulate_grad_batches=2,
    use_distributed_sampler=False,
    enable_progress_bar=False,
).fit(Model(), data)
