"""Rank 1's call fails for a fault of its own: a broken GPU, or a tensor on the wrong one."""

import torch
import torch.distributed as dist
from support.nccl import fail_gpu, on_gpu, start_nccl
from support.prelude import variant

rank = start_nccl(eager=True)
total = on_gpu()
dist.barrier()
if rank == 1 and variant() == "broken":
    dist.group.WORLD._wait_for_pending_works()  # or NCCL's watchdog might meet the error first
    fail_gpu()
elif rank == 1:
    total = torch.ones(1).to("cuda:2")
dist.all_reduce(total)  # here
total.item()
