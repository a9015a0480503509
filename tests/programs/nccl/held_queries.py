"""Runs Python code while the guard's query of an event is held up in the driver."""

import time

import torch.distributed as dist
from support.nccl import finish, hold_queries, is_a_query_held, on_gpu, start_nccl
from support.prelude import signal_file, wait_for_file

rank = start_nccl()
total = on_gpu()
if rank == 0:
    hold_queries(0.5)
    dist.all_reduce(total)  # it stays unfinished, so the guard keeps asking
    while not is_a_query_held():
        time.sleep(0.01)
    hold_queries(0)
    signal_file("ran-during-a-query")
else:
    wait_for_file("ran-during-a-query")
    dist.all_reduce(total)
assert total.item() == 2
finish()
