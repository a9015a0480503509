"""Rank 1 asks for more memory than any GPU has."""

import torch
import torch.distributed as dist
from support.nccl import start_nccl

rank = start_nccl()
if rank == 1:
    torch.empty(1 << 42, device="cuda")  # here
dist.barrier()
