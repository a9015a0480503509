"""Rank 0 waits in a way that puts no marker into a stream, or both ranks end with calls queued."""

import time

import torch.distributed as dist
from support.nccl import on_gpu, start_untimed
from support.prelude import variant

rank = start_untimed()
total = on_gpu()
if variant() == "future":
    if rank == 1:
        time.sleep(999)  # here: future
    dist.all_reduce(total, async_op=True).get_future().wait()
    total.item()
else:
    groups = [dist.group.WORLD, dist.new_group(backend="gloo" if variant() == "gloo" else None)]
    for group in groups:
        dist.all_reduce(total, group=group)
    total.item()
    for group in groups[::-1] if rank else groups:
        dist.all_reduce(total, group=group)
