"""Rank 2 queues an extra call, and blocks on a later line."""

import torch
import torch.distributed as dist
from support.prelude import start
from support.queued_backend import synchronize

rank = start("queued")

if rank == 2:
    dist.broadcast(torch.ones(1), 0)  # here
for _ in range(50):
    dist.all_reduce(torch.ones(1))
synchronize()
