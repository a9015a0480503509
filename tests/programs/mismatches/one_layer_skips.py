"""The last of three like layers skips its call on rank 1."""

import torch.distributed as dist
from support.prelude import build, start, step
from torch import nn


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
