"""Asks whether CUDA is available, and then forks its rank."""

import torch
import torch.distributed as dist
from support.prelude import start


def work(rank):
    start("nccl", rank=0, world_size=1)
    dist.barrier()


torch.cuda.is_available()
torch.multiprocessing.start_processes(work, start_method="fork")  # here
