"""Rank 0 waits for a message from a rank that is in a barrier."""

import torch
import torch.distributed as dist
from support.prelude import start

if start() == 0:
    dist.recv(torch.empty(1), 1)  # here
dist.barrier()
