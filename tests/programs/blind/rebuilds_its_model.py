"""One model after another, with one layer that communicates. Their ids may be equal."""

import gc

import torch
import torch.distributed as dist
from support.prelude import start
from torch import nn


class Synced(nn.Module):
    def forward(self, value, op):
        dist.all_reduce(value, op)


class Net(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.add_module(name, Synced())

    def forward(self, op):
        next(self.children())(torch.ones(1), op)


rank = start()
for name in [*(f"early{number}" for number in range(20)), "last"]:
    Net(name)(dist.ReduceOp.MAX if rank and name == "last" else dist.ReduceOp.SUM)
    gc.collect(0)
dist.barrier()
