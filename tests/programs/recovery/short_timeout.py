"""Both ranks receive first, on a group whose timeout is short."""

from datetime import timedelta

import torch
import torch.distributed as dist
from support.prelude import result, start, variant

rank = start()
side = dist.new_group(timeout=timedelta(seconds=4))
try:
    dist.recv(torch.ones(1), 1 - rank, side)  # here
except RuntimeError:
    if variant() == "uncaught":
        raise
total = torch.ones(1)
dist.all_reduce(total)
result(total)
dist.destroy_process_group()
