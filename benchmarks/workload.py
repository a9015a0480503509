"""One rank. For each count on standard input it runs the task that often and prints the times."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

signal.alarm(1200)
hooks = __import__("hooks") if os.environ.get("BENCH_HOOKS") else None
began = time.perf_counter()
if os.environ.get("BENCH_GUARD"):
    import ddpguard

    ddpguard.install()
ON_GPU = bool(os.environ.get("BENCH_GPU"))
dist.init_process_group("nccl" if ON_GPU else "gloo")
device = "cuda" if ON_GPU else "cpu"
value = torch.zeros((), device=device)
dist.all_reduce(value)
start_up = time.perf_counter() - began


def scalar():
    dist.all_reduce(value)


def fault():
    dist.barrier()
    print(time.monotonic(), flush=True)
    dist.barrier() if dist.get_rank() else dist.broadcast(value, 1)


# Layers, their width, and the rows of a batch. "large" has 100 million parameters.
if ON_GPU:
    MODELS = {"step": (8, 2048, 4096), "large": (24, 2048, 4096)}
else:
    MODELS = {"step": (8, 256, 288), "large": (24, 2048, 8)}


def make_step(depth, width, rows):
    layers = [m for _ in range(depth) for m in (nn.Linear(width, width), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    batch = torch.randn(rows, width, device=device)

    def step():
        optimizer.zero_grad()
        loss = model(batch).pow(2).mean()
        loss.backward()
        optimizer.step()
        loss.item()

    return step


task = make_step(*MODELS[sys.argv[1]]) if sys.argv[1] in MODELS else globals()[sys.argv[1]]
print(start_up, flush=True)
for line in sys.stdin:
    times = []
    dist.barrier()
    before = hooks and hooks.seconds
    for _ in range(int(line)):
        began = time.perf_counter()
        task()
        if len(times) < 20_000:
            times.append(time.perf_counter() - began)
    print(*([sum(times), hooks.seconds - before] if hooks else times), flush=True)
