"""All ranks make the same first call, and it never completes."""

import torch
import torch.distributed as dist
from support.prelude import start
from support.queued_backend import link, synchronize

rank = start("queued")

link.clear()
dist.all_reduce(torch.ones(1))  # here
synchronize()
