"""Trains compiled and in mixed precision. Only its rate on rank 1 is wrong."""

import torch
import torch.distributed as dist
from support.prelude import build, result, say, start
from torch import nn
from torch._dynamo.utils import counters


class Net(nn.Linear):
    def forward(self, batch):
        return super().forward(batch) * 2


@torch.compile(backend="eager")
def both_passes(batch):
    with torch.autocast("cpu", torch.float16):
        loss = model(batch).float().pow(2).mean()
    scaler.scale(loss).backward()


rank = start()
model, optimizer = build(torch.compile(Net(4, 1), backend="eager"))
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
for number in range(50):
    batch = torch.randn(4, 4)
    batch[0, 0] = float("inf") if (rank, number) == (0, 12) else 0
    optimizer.param_groups[0]["lr"] = 0.05 if rank and number > 20 else 0.01
    optimizer.zero_grad()
    both_passes(batch)
    scaler.step(optimizer)
    scaler.update()
assert scaler.get_scale() < 2**16 and counters["stats"]["unique_graphs"]
breaks = sum(counters["graph_break"].values())
say(f"{counters['stats']} {breaks}")
result(torch.tensor([counters["stats"]["unique_graphs"], breaks]), *model.parameters())
dist.barrier()
