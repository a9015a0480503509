"""Rank 1 is killed before a barrier."""

import os
import signal

import torch.distributed as dist
from support.nccl import on_gpu, start_nccl

rank = start_nccl()
on_gpu().item()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
