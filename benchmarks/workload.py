"""One rank. It answers each request on standard input with a line of numbers."""

import itertools
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

signal.alarm(3600)
switch = __import__("switch") if os.environ.get("BENCH_SWITCH") else None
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
    print(time.monotonic(), flush=True)
    dist.barrier() if dist.get_rank() else dist.broadcast(value, 1)


# Layers, their width, and the rows of a batch. "large" has 100 million parameters.
if ON_GPU:
    MODELS = {"step": (8, 2048, 4096), "large": (24, 2048, 4096)}
else:
    MODELS = {"step": (8, 256, 288), "large": (24, 2048, 8)}


def batches(rows, width):
    """Ready-made, so that loading does not pad the step. An epoch has 1,000 steps."""
    made = [torch.randn(rows, width, device=device) for _ in range(5)]
    dataset = made * 200 * dist.get_world_size()
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=None, sampler=sampler)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def make_step(depth, width, rows):
    layers = [m for _ in range(depth) for m in (nn.Linear(width, width), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    torch.manual_seed(dist.get_rank())
    data = batches(rows, width)

    def step():
        optimizer.zero_grad()
        loss = model(next(data)).pow(2).mean()
        loss.backward()
        optimizer.step()
        loss.item()

    return step


task = make_step(*MODELS[sys.argv[1]]) if sys.argv[1] in MODELS else globals()[sys.argv[1]]


def timed(count):
    times = []
    for _ in range(count):
        began = time.perf_counter()
        task()
        if len(times) < 20_000:
            times.append(time.perf_counter() - began)
    return times


def answer(request, *words):
    if request == "threads":
        return [switch.heartbeat_thread()]
    dist.barrier()
    if request == "fault":
        return fault()
    if request != "turns":
        return timed(int(request))
    times = []
    for digit in words[1]:
        switch.turn(digit == "1")
        times += timed(int(words[0]))
    switch.turn(True)
    return times


print(start_up, flush=True)
for line in sys.stdin:
    print(*answer(*line.split()), flush=True)
