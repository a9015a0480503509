"""Rank 2 alone calls a barrier, in the tenth round."""

import torch
import torch.distributed as dist
from support.prelude import start

rank = start()
for i in range(20):
    dist.all_reduce(torch.ones(1))
    if rank == 2 and i == 9:
        dist.barrier()  # here
