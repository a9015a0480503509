"""Rank 0 broadcasts while the other ranks are in a barrier."""

import torch
import torch.distributed as dist
from support.prelude import start

rank = start()
dist.barrier() if rank else dist.broadcast(torch.ones(1), 1)
