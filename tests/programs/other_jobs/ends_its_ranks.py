"""A parent that is no rank starts a server on two ranks, and ends them one by one."""

import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from support.prelude import say, signal_file, start, wait_for_file


def serve(rank):
    start(init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    signal_file(f"ready{rank}")
    if rank == 0:
        time.sleep(1000)
    dist.broadcast(torch.ones(1), 0)


server = mp.start_processes(serve, nprocs=2, join=False, start_method="fork")
wait_for_file("ready0")
wait_for_file("ready1")
for process in server.processes:
    process.terminate()
    process.join()
    time.sleep(1)
say("served")
