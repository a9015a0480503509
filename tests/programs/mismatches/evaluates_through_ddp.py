"""Rank 0 alone evaluates through the wrapper of a model that has buffers."""

import torch
import torch.distributed as dist
from support.prelude import build, start, step
from torch import nn

rank = start()
model, optimizer = build(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
for _ in range(3):
    step(model, optimizer)
if rank == 0:
    with torch.no_grad():
        model(torch.randn(4, 4))  # here
dist.barrier()
