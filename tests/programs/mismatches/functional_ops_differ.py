"""Rank 2 gives a functional collective another operation."""

import torch
import torch.distributed as dist
from support.prelude import start
from torch.distributed import _functional_collectives as functional

rank = start()
op = "max" if rank == 2 else "sum"
total = functional.all_reduce(torch.ones(2), op, dist.group.WORLD)  # here
total.tolist()
