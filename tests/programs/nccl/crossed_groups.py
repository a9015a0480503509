"""The ranks use two groups in opposite orders, and wait for the GPU in between."""

import itertools

import torch
import torch.distributed as dist
from support.nccl import finish, late_gpu, late_host, on_gpu, own_gpu, start_nccl, warm_groups
from support.prelude import variant

rank = start_nccl()
groups, device = warm_groups(2), own_gpu()


def reduce_twice(first, second, how):
    total, inputs = on_gpu(), torch.ones(4)
    dist.all_reduce(total, group=first)
    if how == "device":
        torch.cuda.synchronize()  # here: device
    elif how == "stream":
        torch.cuda.current_stream().synchronize()  # here: stream
    elif how == "item":
        total.item()  # here: item
    elif how == "float":
        float(total)  # here: float
    elif how == "to":
        inputs.to(device)  # here: to
    elif total:  # here: if
        inputs += 1
    dist.all_reduce(total, group=second)
    assert total.item() == 4


if variant() == "correct":
    ways = ["device", "stream", "item", "float", "to", "if"]
    for how, be_late in zip(ways, itertools.cycle([late_gpu, late_host])):
        if rank == 1:
            be_late()
        reduce_twice(*groups, how)
else:
    reduce_twice(groups[rank], groups[1 - rank], variant())
finish()
