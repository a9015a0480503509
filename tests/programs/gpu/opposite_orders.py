"""The ranks use two groups in opposite orders."""

import torch
import torch.distributed as dist
from support.nccl import ones, start_nccl

rank = start_nccl()
groups = [dist.new_group(), dist.new_group()]
for group in groups:
    dist.all_reduce(ones(), group=group)
total = ones()
torch.cuda.synchronize()
dist.all_reduce(total, group=groups[rank])  # here
total.item()
dist.all_reduce(total, group=groups[1 - rank])
