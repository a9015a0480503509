"""Only rank 0 creates a group of both ranks."""

import torch.distributed as dist
from support.prelude import start

if start() == 0:
    dist.new_group([0, 1])  # here
dist.barrier()
