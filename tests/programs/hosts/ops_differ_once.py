"""Rank 2 reduces with another operation once, in a job that never ends."""

import time

import torch
import torch.distributed as dist
from support.prelude import start

rank = start()
for i in range(10**9):
    op = dist.ReduceOp.MAX if (rank, i) == (2, 300) else dist.ReduceOp.SUM
    dist.all_reduce(torch.ones(1), op)  # here
    time.sleep(0.002)
