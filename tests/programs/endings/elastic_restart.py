"""Mismatches in its first attempt under torchrun, and is correct in its second."""

import os

import torch
import torch.distributed as dist
from support.prelude import start

rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, False, wait_for_workers=False)
start(store=dist.PrefixStore(attempt, store), rank=rank, world_size=2)
dist.barrier()
if rank == 0 and attempt == "0":
    dist.broadcast(torch.ones(1), 0)
dist.barrier()
