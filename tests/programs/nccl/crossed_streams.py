"""The ranks use two groups in opposite orders, each in a stream that waits for the one before."""

import torch
import torch.distributed as dist
from support.nccl import finish, late_gpu, late_host, on_gpu, start_nccl, warm_groups
from support.prelude import variant

rank = start_nccl()
groups, streams = warm_groups(2), [torch.cuda.Stream(), torch.cuda.Stream()]


def reduce_in_turn(order, join):
    total, previous = on_gpu(), torch.cuda.current_stream()
    for number in order:
        join(streams[number], previous)
        previous = streams[number]
        with torch.cuda.stream(previous):
            dist.all_reduce(total, group=groups[number])  # here
    join(torch.cuda.current_stream(), previous)
    assert total.item() == 4


def by_stream(later, earlier):
    later.wait_stream(earlier)


def by_event(later, earlier):
    later.wait_event(earlier.record_event())


if variant() == "correct":
    for join, be_late in (by_stream, late_host), (by_event, late_gpu):
        if rank == 1:
            be_late()
        reduce_in_turn([0, 1], join)
else:
    reduce_in_turn([rank, 1 - rank], by_event if variant() == "event" else by_stream)
finish()
