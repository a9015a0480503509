"""Trains while the variant's mishap befalls the guard's surroundings."""

import os
import shutil
import signal
import time

import psutil
import torch
import torch.distributed as dist
from support.prelude import result, start, variant
from torch import nn

from ddpguard._linux import own_processes


def kill_monitor():
    while True:  # it is the supervisor's child only once it has detached itself
        children = psutil.Process(os.getppid()).parent().children()
        for child in children:
            if own_processes.MONITOR in (child.as_dict(["cmdline"])["cmdline"] or ()):
                return child.kill()
        time.sleep(0.02)


def mishap(i):
    if (variant(), i) == ("folder_deleted", 3):
        shutil.rmtree("ddpguard-runs", ignore_errors=True)
    elif (variant(), i) == ("clock_jumps", 3):
        time.time = lambda real=time.time: real() + 86400
    elif (variant(), i) == ("monitor_killed", 3) and rank == 0:
        kill_monitor()
    elif (variant(), i) == ("store_freezes", 3):
        os.kill(int(os.environ["STORE_PID"]), signal.SIGSTOP)
        time.sleep(4)
    elif (variant(), i) in [("full_from_the_start", -1), ("fills_up", 3)]:
        os.system("cat /dev/zero >>disk/filler")
    elif (variant(), i) == ("read_only", -1):
        os.system("mount -o remount,ro disk")


mishap(-1)
if variant() == "store_freezes":
    store = dist.TCPStore("127.0.0.1", int(os.environ["STORE_PORT"]), 1, False)
    rank = start(store=store, rank=int(os.environ["RANK"]), world_size=2)
else:
    rank = start()
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)))
for i in range(12):
    mishap(i)
    model(torch.randn(4, 4)).pow(2).mean().backward()
    # Each call is on a new line, for which the guard has a note to write.
    eval(compile("dist.all_reduce(torch.ones(1))", f"site{i}.py", "eval"))
    time.sleep(0.05)
result(*[parameter.grad for parameter in model.parameters()])
dist.destroy_process_group()
