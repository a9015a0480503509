"""Rank 1 gives an all-to-all with equal splits a larger tensor."""

import torch
import torch.distributed as dist
from support.prelude import start

size = 6 if start() == 1 else 3
dist.all_to_all_single(torch.empty(size), torch.ones(size))  # here
dist.barrier()
