"""Rank 1 makes the fault whose code is the variant."""

import os
import signal

import torch
import torch.distributed as dist
from support.prelude import start, variant

rank = start()
dist.barrier()
if rank == 1:
    if variant() == "rank-died":
        os.kill(os.getpid(), signal.SIGKILL)
    elif variant() == "rank-raised":
        raise KeyError("x")
    elif variant() == "deadlock":
        dist.recv(torch.ones(1), 2)
dist.barrier()
