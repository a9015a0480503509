"""Rank 1 queues a kernel that does not end, at the point that the variant names."""

import torch
import torch.distributed as dist
from support.nccl import busy_gpu, on_gpu, start_untimed
from support.prelude import variant

rank = start_untimed()
total = on_gpu()


def stick(when):
    if rank == 1 and variant() == when:
        busy_gpu(999)


work = dist.all_reduce(total, op=dist.ReduceOp.MAX, async_op=True)
stick("before-wait")
work.wait()
stick("before-call")
if variant() == "no-call":
    stick("no-call")
    torch.cuda.synchronize()  # here: no-call
dist.all_reduce(total)
total.item()
