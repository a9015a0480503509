"""The ranks reduce different types of one size, and then make many correct calls."""

import torch
import torch.distributed as dist
from support.prelude import start

rank = start()
dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32))  # here
for _ in range(300):
    dist.all_reduce(torch.ones(1))
