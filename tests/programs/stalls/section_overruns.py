"""Rank 0 never leaves a section that has a limit of its own."""

import time

import torch.distributed as dist
from support.prelude import start

import ddpguard

rank = start()
if rank == 0:
    with ddpguard.section("validation", timeout=2):
        time.sleep(999)  # here
dist.barrier()
