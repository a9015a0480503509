"""The ranks use two groups in opposite orders."""

import torch
import torch.distributed as dist
from support.nccl import on_gpu, start_nccl

rank = start_nccl()
groups = [dist.new_group(), dist.new_group()]
for group in groups:
    dist.all_reduce(on_gpu(), group=group)
total = on_gpu()
torch.cuda.synchronize()
dist.all_reduce(total, group=groups[rank])  # here
total.item()
dist.all_reduce(total, group=groups[1 - rank])
