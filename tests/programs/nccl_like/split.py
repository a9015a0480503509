"""Splits the default group. One rank is absent from that, or else disagrees on the new group."""

import time

import torch
import torch.distributed as dist
from support.prelude import result, start, variant

rank = start("cpu:gloo")
dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
torch.accelerator.is_available = lambda: True  # torch splits only on an accelerator
torch.accelerator.current_accelerator = lambda: torch.device("cpu")
if variant() == "absent" and rank == 1:
    time.sleep(999)  # here
options = dist.group.WORLD._get_backend(torch.device("cpu")).options
group, total = dist.split_group(split_ranks=[[0, 1]], pg_options=options), torch.ones(1)
dist.all_reduce(total, group=group)
dist.all_reduce(total, group=group) if rank else dist.broadcast(total, 1, group)  # here
result(total)
