"""Asserts that its configuration is the same on all ranks, though rank 1's differs."""

import argparse
import os

import torch
import torch.distributed as dist
from support.prelude import start

import ddpguard

rank = int(os.environ["RANK"])
table = torch.ones(3, 2)
table[1, 1] += rank == 1
config = argparse.Namespace(depth=2, optimizer={"lr": 0.2 if rank == 1 else 0.1}, table=table)
ddpguard.assert_same(seed=0, config=config)  # here
start()
while True:
    dist.barrier()
