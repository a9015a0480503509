"""Makes seven calls once it has read a line, and never ends."""

import time

import torch.distributed as dist

dist.init_process_group("gloo", rank=0, world_size=1)
input()
for _ in range(7):
    dist.barrier()
print("done", flush=True)
time.sleep(999)
