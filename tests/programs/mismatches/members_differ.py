"""Rank 2 creates a group with other members."""

import torch
import torch.distributed as dist
from support.prelude import start

rank = start()
group = dist.new_group([1, 2] if rank == 2 else [0, 1])  # here
dist.all_reduce(torch.ones(1), group=group)
dist.barrier()
