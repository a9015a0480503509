"""Trains correctly, and rank 2 ends later than the others."""

import time

import torch.distributed as dist
from support.prelude import build, start, step

rank = start()
model, optimizer = build()
for _ in range(50):
    step(model, optimizer)
dist.barrier()
time.sleep(2 * (rank == 2))
