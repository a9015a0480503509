"""Asserts that two CUDA tensors are the same on all ranks, though one differs."""

import torch.distributed as dist
from support.nccl import on_gpu, start_nccl

import ddpguard

rank = start_nccl()
ddpguard.assert_same(equal=on_gpu(count=5), table=on_gpu(rank, 5))  # here
dist.destroy_process_group()
