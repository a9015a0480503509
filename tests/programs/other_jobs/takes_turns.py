"""The ranks take turns to be a little late, and at the end they may disagree."""

import time

import torch
import torch.distributed as dist
from support.prelude import result, start, variant

rank, total = start(), torch.ones(1)
for turn in range(2):
    time.sleep(1.5 * (turn == rank))
    dist.all_reduce(total)
if variant() == "then_mismatch":
    dist.barrier() if rank else dist.broadcast(total, 1)  # here
result(total)
dist.destroy_process_group()
