"""Rank 1 never makes the call that rank 0 has queued."""

import time

import torch
import torch.distributed as dist
from support.prelude import start
from support.queued_backend import synchronize

rank = start("queued")

if rank == 1:
    time.sleep(999)  # here
dist.all_reduce(torch.ones(1))
synchronize()
