"""Sets up twice, each time after trying a backend that does not exist."""

import os

import torch
import torch.distributed as dist
from support.prelude import result, start

for name in ("first", "second"):
    place = {
        "init_method": f"file://{os.getcwd()}/{name}{os.getppid()}",
        "world_size": 2,
        "rank": int(os.environ["RANK"]),
    }
    try:
        start("no-such-backend", **place)
    except (AssertionError, RuntimeError, ValueError):
        start(**place)
    total = torch.ones(1)
    dist.all_reduce(total)
    result(total)
    dist.barrier()
    dist.destroy_process_group()
