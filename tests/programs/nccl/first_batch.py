"""A group's first call is a batch of messages: around a ring, or between two of three members."""

import torch.distributed as dist
from support.nccl import batch, finish, late_gpu, late_host, on_gpu, start_nccl
from support.prelude import variant

rank, size = start_nccl(), dist.get_world_size()


def pass_on(group, count):
    ours, theirs = on_gpu(rank), on_gpu(-1)
    right, left = (rank + 1) % count, (rank - 1) % count
    batch((dist.isend, ours, right), (dist.irecv, theirs, left), group=group)
    assert theirs.item() == left


if variant() == "ring":
    for be_late in late_host, late_gpu:
        group = dist.new_group()
        if rank == 1:
            be_late()
        pass_on(group, size)
else:
    group = dist.new_group()
    if variant() == "correct":
        dist.barrier(group)
        if rank == 1:
            late_host()
    if rank < 2:
        pass_on(group, 2)  # here
dist.barrier()
finish()
