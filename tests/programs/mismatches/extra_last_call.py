"""Rank 0 makes one more call after the others have finished."""

import torch
import torch.distributed as dist
from support.prelude import start

rank = start()
dist.barrier()
if rank == 0:
    dist.all_reduce(torch.ones(1))  # here
