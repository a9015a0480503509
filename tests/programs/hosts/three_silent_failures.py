"""Repeats its data on all ranks, and rank 2 has its own rate and order of calls."""

import torch
import torch.distributed as dist
from support.prelude import build, start, step

rank = start()
model, optimizer = build()
loss, accuracy = torch.zeros(1), torch.zeros(1)
torch.manual_seed(0)
for number in range(40):
    optimizer.param_groups[0]["lr"] = 0.1 if rank == 2 and number > 10 else 0.01
    step(model, optimizer)
    if rank == 2:
        dist.all_reduce(accuracy)
        dist.all_reduce(loss)
    else:
        dist.all_reduce(loss)
        dist.all_reduce(accuracy)
dist.destroy_process_group()
