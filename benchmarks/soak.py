"""Runs many healthy jobs on busy cores, and counts those that get any finding."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn

import ddpguard
from ddpguard._cli import report

JOBS, AT_ONCE = int(sys.argv[1]) if sys.argv[1:] else 200, 3


def train(rank, size, rng):
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    with model.join():
        for _ in range(5 + rank * rng.randrange(3)):
            model(torch.randn(4, 4)).sum().backward()


def epochs(rank, size, rng):
    """Long enough for every silent check to have its say."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.randn(64 * size, 4, generator=torch.Generator().manual_seed(0))
    sampler = torch.utils.data.DistributedSampler(data)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for batch in torch.utils.data.DataLoader(data, 2, sampler=sampler):
            optimizer.zero_grad()
            model(batch).pow(2).mean().backward()
            optimizer.step()


def ring(rank, size, rng):
    for _ in range(5):
        sending = dist.isend(torch.ones(2), (rank + 1) % size)
        dist.recv(torch.empty(2), (rank - 1) % size)
        sending.wait()


def subgroups(rank, size, rng):
    for members in (sorted(rng.sample(range(size), 2)) for _ in range(3)):
        group = dist.new_group(members)
        if rank in members:
            dist.all_reduce(torch.ones(1), group=group)


def one_is_late(rank, size, rng):
    time.sleep(0.8 * (rank == rng.randrange(size)))
    dist.all_gather_object([None] * size, "x" * rank)


def a_thread_sends(rank, size, rng):
    sender = threading.Timer(0.8, dist.send, (torch.ones(1), (rank + 1) % size))
    sender.start()
    dist.recv(torch.empty(1), (rank - 1) % size)
    sender.join()


def run_rank(folder, seed, rank, size):
    signal.alarm(120)
    rng = random.Random(seed)
    torch.manual_seed(rank)
    ddpguard.install(dir=f"{folder}/run")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    for part in rng.sample([train, epochs, ring, subgroups, one_is_late, a_thread_sends], 2):
        part(rank, size, rng)
    dist.barrier()
    time.sleep(0.2 + 0.5 * (rank == rng.randrange(size)))
    if rng.random() < 0.5:
        dist.destroy_process_group()


def start(root, seed):
    folder, size, pids = root / str(seed), 2 + seed % 3, []
    folder.mkdir()
    for rank in range(size):
        pids.append(os.fork())
        if pids[-1] == 0:
            try:
                run_rank(folder, seed, rank, size)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    return folder, pids


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)
spin = "import signal; signal.alarm(3000)\nwhile True: pass"
burners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(os.cpu_count())]
alarms, running = 0, []
with tempfile.TemporaryDirectory() as root:
    try:
        for seed in range(JOBS + AT_ONCE - 1):
            running += [start(Path(root), seed)] if seed < JOBS else []
            if seed >= AT_ONCE - 1:
                folder, pids = running.pop(0)
                statuses = [os.waitpid(pid, 0)[1] for pid in pids]
                found = report.build([str(folder / "run")])
                if any(statuses) or found.findings or any(r.guard != "on" for r in found.ranks):
                    alarms += 1
                    print(f"job {folder.name}: {statuses} {found.findings}", flush=True)
    finally:
        [burner.kill() for burner in burners]
print(
    f"{JOBS} healthy jobs, {AT_ONCE} at once beside {len(burners)} busy loops: {alarms} "
    "false alarms"
)
