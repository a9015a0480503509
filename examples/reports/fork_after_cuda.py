"""`CUDA error: initialization error` at the first barrier. Needs one GPU.

ddpguard run -- python fork_after_cuda.py
"""

import torch
import torch.distributed as dist


def work(rank):
    dist.init_process_group("nccl", "tcp://127.0.0.1:0", rank=rank, world_size=1)
    dist.barrier()


if torch.cuda.is_available():  # starts the driver
    torch.multiprocessing.start_processes(work, start_method="fork")  # here: use "spawn"
