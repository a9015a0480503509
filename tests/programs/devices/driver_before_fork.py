"""Starts the CUDA driver without torch, and then forks its rank."""

import ctypes

import torch
import torch.distributed as dist
from support.prelude import start


def work(rank):
    start("nccl", rank=0, world_size=1)
    dist.barrier()


ctypes.CDLL("libcuda.so.1").cuInit(0)
torch.multiprocessing.start_processes(work, start_method="fork")  # here
