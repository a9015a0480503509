"""Rank 1 is absent from a call on a group whose timeout is short."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
from support.prelude import start

rank = start()
group = dist.new_group(timeout=timedelta(seconds=5))
if rank == 1:
    time.sleep(999)  # here
dist.all_reduce(torch.ones(1), group=group)
