"""Rank 1 gets a NaN in its input when the guard samples only seldom."""

import torch
import torch.distributed as dist
from support.nccl import start_nccl
from support.prelude import build, settle_in
from torch import nn

rank = start_nccl()
model, optimizer = build(nn.Linear(4, 1).cuda(), device_ids=[0])
settle_in(model, optimizer)
for number in range(40):
    batch = torch.randn(4, 4) * (float("nan") if (rank, number) == (1, 3) else 1)
    optimizer.zero_grad()
    model(batch.cuda()).sum().backward()
    optimizer.step()
dist.destroy_process_group()
