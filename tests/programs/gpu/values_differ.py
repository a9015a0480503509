"""Asserts that two CUDA tensors are the same on all ranks, though one differs."""

import torch.distributed as dist
from support.nccl import ones, start_nccl

import ddpguard

rank = start_nccl()
ddpguard.assert_same(equal=ones(5), table=ones(5) * rank)  # here
dist.destroy_process_group()
