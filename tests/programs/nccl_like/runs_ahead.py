"""Rank 0 queues many calls on two groups before rank 1 makes its first."""

import time

import torch
import torch.distributed as dist
from support.prelude import result, start
from support.queued_backend import synchronize

rank = start("queued")

other = dist.new_group()
total = torch.ones(1)
if rank == 1:
    time.sleep(1.5)
for _ in range(30):
    dist.all_reduce(total)
    dist.broadcast(total, 0, group=other)
synchronize()
result(total)
dist.barrier()
