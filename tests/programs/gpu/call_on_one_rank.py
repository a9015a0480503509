"""Rank 0 alone reduces the loss, in the sixth step."""

import torch.distributed as dist
from support.nccl import start_nccl
from support.prelude import build, step
from torch import nn

rank = start_nccl()
model, optimizer = build(nn.Linear(4, 1).cuda())
for i in range(20):
    loss = step(model, optimizer)
    if rank == 0 and i == 5:
        dist.all_reduce(loss)  # here
    loss.item()
