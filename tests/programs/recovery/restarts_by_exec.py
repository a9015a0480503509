"""A watchdog thread replaces each stuck rank's program with a new one."""

import os
import sys
import threading

import torch
import torch.distributed as dist
from support.prelude import result, start

is_first = "RESTARTED" not in os.environ
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
start(init_method=f"file://{os.getcwd()}/store-{is_first}", rank=rank, world_size=world_size)
dist.barrier()
if is_first:
    arguments = sys.executable, [sys.executable, __file__], {**os.environ, "RESTARTED": "1"}
    threading.Timer(1, os.execve, arguments).start()
    dist.recv(torch.ones(1), 1 - rank)
result(torch.ones(1))
dist.destroy_process_group()
