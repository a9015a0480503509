"""Starts its ranks with torch's launcher, by the variant's method. Rank 1 raises."""

import torch
import torch.distributed as dist
from support.prelude import start, variant


def work(rank):
    start(rank=rank, world_size=2)
    if rank == 1:
        raise ValueError("no labels")  # here
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, nprocs=2, start_method=variant())
