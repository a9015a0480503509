"""Rank 0 stops itself with SIGSTOP."""

import os
import signal

import torch.distributed as dist
from support.prelude import start

rank = start()
dist.barrier()
if rank == 0:
    os.kill(os.getpid(), signal.SIGSTOP)
dist.barrier()
