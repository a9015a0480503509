"""Rank 0 sends more than rank 1 receives."""

import torch
import torch.distributed as dist
from support.prelude import start

if start() == 0:
    dist.send(torch.ones(8), 1)
else:
    dist.recv(torch.empty(4), 0)  # here
dist.barrier()
