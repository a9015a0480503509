"""Trains correctly on the GPU, over the backend that the variant names."""

import torch
import torch.distributed as dist
from support.nccl import start_nccl
from support.prelude import build, result, start, step, variant
from torch import nn

if variant() == "nccl":
    start_nccl()
    norm = nn.SyncBatchNorm
else:
    start()
    norm = nn.BatchNorm1d
net = nn.Sequential(nn.Linear(4, 8), norm(8), nn.Linear(8, 1)).cuda()
model, optimizer = build(net, device_ids=[0])
for _ in range(30):
    dist.all_reduce(step(model, optimizer))
list(torch.utils.data.DataLoader(range(4), num_workers=1))  # it forks, with events about
result(*model.parameters())
dist.barrier()
dist.destroy_process_group()
