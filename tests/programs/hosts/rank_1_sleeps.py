"""Rank 1 never comes to the second barrier."""

import time

import torch.distributed as dist
from support.prelude import start

rank = start()
dist.barrier()
if rank == 1:
    time.sleep(999)  # here
dist.barrier()
