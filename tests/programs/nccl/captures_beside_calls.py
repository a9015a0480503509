"""Rank 0 captures a graph while its calls in another stream wait for rank 1."""

import time

import torch
import torch.distributed as dist
from support.nccl import finish, on_gpu, start_nccl
from support.prelude import signal_file, wait_for_file

rank = start_nccl()
total, counter, side = on_gpu(), on_gpu(), torch.cuda.Stream()
counter.add_(0)
torch.cuda.synchronize()
if rank == 1:
    wait_for_file("captured")
dist.all_reduce(total)
dist.all_reduce(total, async_op=True).wait()
if rank == 0:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        graph.capture_begin()
        counter.add_(1)
        time.sleep(1.5)  # several of the guard's polls fall due
        graph.capture_end()
    signal_file("captured")
    graph.replay()
assert total.item() == 4
finish()
