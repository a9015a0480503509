"""Rank 1 is absent from a call until NCCL's watchdog aborts."""

import time
from datetime import timedelta

import torch.distributed as dist
from support.nccl import on_gpu, start_nccl

rank = start_nccl(timeout=timedelta(seconds=20))
if rank == 1:
    time.sleep(999)  # here
total = on_gpu()
dist.all_reduce(total)
total.item()
