"""One rank of host_cost.py, on NCCL. It answers each request with a line of numbers."""

import functools
import os
import signal
import sys
import threading
import time
import traceback

import torch
import torch.distributed as dist
from torch import nn

signal.alarm(3600)
CHECKOUT = os.environ.get("BENCH_CHECKOUT")
if CHECKOUT:
    import ddpguard

    PACKAGE = os.path.join(CHECKOUT, "ddpguard", "")
    assert ddpguard.__file__.startswith(PACKAGE), f"{ddpguard.__file__} is another checkout's"
    ddpguard.install()
torch.cuda.set_device(int(os.environ["RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
value = torch.zeros((), device="cuda")


def network():
    """Return many small layers, so that the host is what a step waits for."""
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(24))
    return nn.Sequential(*blocks).cuda()


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    for block in model:
        fully_shard(block)
    return fully_shard(model)


def training(model):
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(4, 16).cuda()

    def step():
        loss = model(batch).pow(2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())

    return step


@functools.cache
def workload(name):
    return {
        "sync": lambda: lambda: dist.all_reduce(value),
        "async": lambda: lambda: dist.all_reduce(value, async_op=True).wait(),
        "ddp": lambda: training(nn.parallel.DistributedDataParallel(network())),
        "fsdp2": lambda: training(sharded(network())),
    }[name]()


def heartbeat_clock():
    """Return the processor clock of the guard's thread, without relying on one checkout's names."""
    (clock,) = [
        time.pthread_getcpuclockid(thread)
        for thread, innermost in sys._current_frames().items()
        if thread != threading.get_ident()
        and any(
            frame.f_code.co_filename.startswith(PACKAGE) and "heartbeat" in frame.f_code.co_filename
            for frame, _ in traceback.walk_stack(innermost)
        )
    ]
    return clock


def timed(call, lead_in, count):
    """Return the seconds for each call, and how many of them the heartbeat thread ran."""
    clock = heartbeat_clock() if CHECKOUT else None  # it raises if the guard has turned itself off
    for _ in range(lead_in):
        call()
    beats = -time.clock_gettime(clock) if CHECKOUT else 0.0
    began = time.perf_counter()
    for _ in range(count):
        call()
    seconds = time.perf_counter() - began
    beats += time.clock_gettime(clock) if CHECKOUT else 0.0
    torch.cuda.synchronize()
    return seconds / count, beats / count


dist.all_reduce(value)
print(0, flush=True)
for line in sys.stdin:
    name, *counts = line.split()
    print(*timed(workload(name), *map(int, counts)), flush=True)
