"""Calls `assert_same` after one group is destroyed, and before the next is set up."""

import os

import torch.distributed as dist
from support.prelude import start, variant

import ddpguard

rank = int(os.environ["RANK"])
for attempt in range(2):
    ddpguard.assert_same(size=attempt * rank if variant() == "differs" else attempt)  # here
    store = f"file://{os.getcwd()}/{variant()}{attempt}"  # a stopped job leaves its file behind
    start(init_method=store, rank=rank, world_size=2)
    dist.barrier()
    dist.destroy_process_group()
