"""Catches its own exit, and then an exception that a signal handler raises."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from support.prelude import signal_file, start

rank = start()
try:
    try:
        int("x")
    except ValueError:
        sys.exit(2)
except SystemExit:
    pass


def preempt(*_):
    raise RuntimeError("preempted")


signal.signal(signal.SIGUSR1, preempt)
work = dist.barrier(async_op=True) if rank == 0 else None
try:
    if rank == 0:
        signal_file(f"{os.getpid()}.pid")
        work.wait()
        time.sleep(999)
except RuntimeError:
    pass
if rank == 1:
    import glob

    while not glob.glob("*.pid"):
        time.sleep(0.02)
    os.kill(int(glob.glob("*.pid")[0][:-4]), signal.SIGUSR1)
    dist.barrier()
dist.all_reduce(torch.ones(1))
