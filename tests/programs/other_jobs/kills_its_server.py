"""Rank 0 starts a server with two ranks of its own, and kills them one after the other."""

import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from support.prelude import result, start

if sys.argv[1:]:
    address = f"file://{os.path.abspath('server')}"
    dist.init_process_group("gloo", address, rank=int(sys.argv[1]), world_size=2)
    dist.barrier()
    print("ready", flush=True)
    while True:
        dist.barrier()
        time.sleep(0.05)

if start() == 0:
    command = [sys.executable, "train.py"]
    servers = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE) for rank in "01"]
    for server in servers:
        server.stdout.readline()
    for server in servers:
        server.kill()
        time.sleep(1.5)
        server.wait()
total = torch.ones(1)
dist.all_reduce(total)
result(total)
