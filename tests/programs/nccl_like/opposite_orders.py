"""The ranks use two groups in opposite orders."""

import torch
import torch.distributed as dist
from support.prelude import start
from support.queued_backend import synchronize

rank = start("queued")

groups = [dist.new_group(), dist.new_group()]
dist.all_reduce(torch.ones(1), group=groups[rank])  # here
dist.all_reduce(torch.ones(1), group=groups[1 - rank])
synchronize()
