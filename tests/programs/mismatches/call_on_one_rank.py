"""Rank 0 alone reduces the loss, in the sixth step."""

import torch.distributed as dist
from support.prelude import build, start, step

rank = start()
model, optimizer = build()
for i in range(20):
    loss = step(model, optimizer)
    if rank == 0 and i == 5:
        dist.all_reduce(loss)  # here
