"""Sets up and destroys its group many times."""

import gc
import os

import torch
import torch.distributed as dist
from support.prelude import result

rank = int(os.environ["RANK"])
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank == 0)
descriptors = []
for trial in range(10):
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(trial), store), rank=rank, world_size=2
    )
    dist.barrier()
    dist.destroy_process_group()
    gc.collect()
    descriptors.append(len(os.listdir("/proc/self/fd")))
assert descriptors[-1] <= descriptors[1] + 2, descriptors
result(torch.ones(1))
