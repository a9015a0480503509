"""Trains with DDP, FSDP2 and HSDP, and reshards a DTensor, while one rank's GPU lags."""

import torch
import torch._dynamo
import torch.distributed as dist
from support.nccl import busy_gpu, finish, late_gpu, on_gpu, start_nccl
from support.prelude import build, step, variant
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

rank, size = start_nccl(eager=True), dist.get_world_size()
line = init_device_mesh("cuda", (size,))


def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)).cuda()


def sharded(mesh):
    model = layers()
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def train(model, optimizer, be_late):
    for number in range(4):
        if (rank, number) == (1, 2):
            be_late()
        loss = step(model, optimizer)
    loss.item()


if variant() == "stuck":
    train(*sharded(line), lambda: busy_gpu(999))  # here

train(*build(layers()), late_gpu)
train(*sharded(line), late_gpu)
grid = init_device_mesh("cuda", (2, size // 2), mesh_dim_names=("replicate", "shard"))
train(*sharded(grid), late_gpu)

rows = DTensor.from_local(on_gpu(rank, size).view(1, size), line, [Shard(0)])
if rank == 1:
    late_gpu()
columns = rows.redistribute(line, [Shard(1)])
assert columns.to_local().shape == (size, 1)
assert columns.full_tensor().cpu().shape == (size, size)
finish()
