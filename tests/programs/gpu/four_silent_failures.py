"""Repeats its data on all ranks, and rank 1 has its own rate, a delay and a NaN."""

import time

import torch
import torch.distributed as dist
from support.nccl import start_nccl
from support.prelude import build
from torch import nn

rank = start_nccl()
model, optimizer = build(nn.Linear(4, 1).cuda(), device_ids=[0])
for number in range(100):
    optimizer.param_groups[0]["lr"] = 0.1 if rank and number > 10 else 0.01
    time.sleep(0.1 * rank)
    batch = torch.full((4, 4), float("nan") if (rank, number) == (1, 90) else number / 100)
    optimizer.zero_grad()
    model(batch.cuda()).sum().backward()
    optimizer.step()
dist.destroy_process_group()
