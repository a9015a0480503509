"""With TORCH_DISTRIBUTED_DEBUG=DETAIL a call blocks as it is issued, as NCCL's first one does."""

import time

import torch
import torch.distributed as dist
from support.prelude import start
from torch.distributed import _functional_collectives as functional

if start() == 1:
    time.sleep(999)  # here
functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
