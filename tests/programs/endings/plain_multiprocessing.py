"""Starts its ranks with `multiprocessing`, and ignores that rank 1 raises."""

import multiprocessing

import torch.distributed as dist
from support.prelude import start


def work(rank):
    start(rank=rank, world_size=2)
    if rank == 1:
        raise ValueError("no labels")  # here
    dist.barrier()


context = multiprocessing.get_context("fork")
ranks = [context.Process(target=work, args=(rank,)) for rank in range(2)]
[rank.start() for rank in ranks]
[rank.join() for rank in ranks]
