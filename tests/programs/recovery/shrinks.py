"""Rank 1 leaves, and the others shrink the default group. gloo stands in for NCCL's part."""

import os
import sys
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from support.prelude import result, say, start, variant
from torch.distributed import distributed_c10d as c10d

rank = start()
dist.barrier()
if rank == 1:
    sys.exit()
store = dist.FileStore(os.path.abspath("shrunk"), 2)
backend = SimpleNamespace(shrink=lambda *_: dist.ProcessGroupGloo(store, rank // 2, 2))
c10d._validate_shrink_backend_requirements = lambda _: backend
dist.shrink_group([1])
say("shrunk")
total = torch.ones(1)
for turn in range(2):
    time.sleep(1.5 * (dist.get_rank() == turn))
    dist.all_reduce(total)
if variant() == "then_mismatch":
    dist.barrier() if rank else dist.broadcast(total, 1)  # here
result(total)
dist.destroy_process_group()
