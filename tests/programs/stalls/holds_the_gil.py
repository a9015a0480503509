"""Rank 1 sleeps in C code that keeps the GIL."""

import ctypes

import torch.distributed as dist
from support.prelude import start

rank = start()
dist.barrier()
if rank == 1:
    ctypes.PyDLL(None).sleep(999)  # here
dist.barrier()
