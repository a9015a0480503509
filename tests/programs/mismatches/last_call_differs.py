"""Rank 1 reduces with another operation in the job's only call."""

import torch
import torch.distributed as dist
from support.prelude import start

rank = start()
dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM)  # here
