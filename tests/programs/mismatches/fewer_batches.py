"""Rank 1 has fewer batches. The variant is what follows the loop."""

import torch.distributed as dist
from support.prelude import build, start, step, variant

rank = start()
model, optimizer = build()
for _ in range(4 if rank == 1 else 6):
    step(model, optimizer)  # here
if variant() == "barrier":
    dist.barrier()
elif variant() == "destroy":
    dist.destroy_process_group()
