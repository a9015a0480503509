"""Rank 1 loses its link after some calls have worked."""

import torch.distributed as dist
from support.nccl import cut_link, on_gpu, start_untimed

rank = start_untimed()
total = on_gpu()
if rank == 1:
    cut_link()
dist.all_reduce(total)  # here
total.item()
