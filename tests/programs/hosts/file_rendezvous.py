"""Sets up through a file in the folder above its host's, and then mismatches."""

import os

import torch
import torch.distributed as dist
from support.prelude import start

place = {"rank": int(os.environ["RANK"]), "world_size": 2}
rank = start(init_method=f"file://{os.path.dirname(os.getcwd())}/store", **place)
dist.broadcast(torch.ones(1), 0) if rank else dist.barrier()  # here
