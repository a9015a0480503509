"""Trains with a long wait, and prints the GPUs on which it then has a context."""

import torch
import torch.distributed as dist
from support.nccl import gpus_with_context, late_host, on_gpu, own_gpu, start_nccl
from support.prelude import build, say, step
from torch import nn

rank = start_nccl()
model, optimizer = build(nn.Linear(4, 1).to(own_gpu()))
for number in range(3):
    if (rank, number) == (0, 1):
        late_host()
    dist.all_reduce(on_gpu(), async_op=True).wait()
    step(model, optimizer).item()
    torch.cuda.synchronize()
dist.destroy_process_group()
say(f"RESULT rank_{rank}_on_{'_'.join(map(str, gpus_with_context()))}")
