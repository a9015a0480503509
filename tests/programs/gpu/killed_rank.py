"""Rank 1 is killed before a barrier."""

import os
import signal

import torch.distributed as dist
from support.nccl import ones, start_nccl

rank = start_nccl()
ones().item()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
