"""Captures a CUDA graph while the guard polls a call that is still queued."""

import sys
import time

import torch
import torch.distributed as dist
from support.nccl import on_gpu, start_nccl
from support.prelude import result

rank = start_nccl()
total, graph, side = on_gpu(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
total.add_(1)
torch.cuda.synchronize()
time.sleep(0.5)  # NCCL's own watchdog must be done with the earlier calls
torch.cuda._sleep(2_000_000_000)
if "ddpguard" in sys.modules:
    from ddpguard._capture.comms.queues import Queues
    from ddpguard._capture.core.state import guard

    guard.attempt.part(Queues).follow([guard.recorder.latest])
with torch.cuda.stream(side):
    graph.capture_begin()
    total.add_(1)
    time.sleep(1)
    dist.all_reduce(total)
    graph.capture_end()
torch.cuda.synchronize()
for _ in range(3):
    graph.replay()
result(total)
del graph
dist.destroy_process_group()
