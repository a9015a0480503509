"""Shortens the group's timeout, and then rank 1 is absent until NCCL's watchdog aborts rank 0."""

import time
from datetime import timedelta

import torch.distributed as dist
from support.nccl import on_gpu, start_nccl
from torch.distributed import distributed_c10d

rank = start_nccl()
total = on_gpu()
dist.barrier()
set_timeout = getattr(distributed_c10d, "set_timeout", None) or distributed_c10d._set_pg_timeout
set_timeout(timedelta(seconds=3))
if rank == 1:
    time.sleep(999)  # here
dist.all_reduce(total)
total.item()
