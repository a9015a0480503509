"""Compiles functions that use streams, events and synchronize, and prints how each fares."""

import torch
import torch._dynamo
import torch.distributed as dist
from support.nccl import finish, on_gpu, start_nccl
from support.prelude import say

rank = start_nccl()
side = torch.cuda.Stream()


def joins_streams(x):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y = x.clone()
    torch.cuda.current_stream().wait_stream(side)
    return y


def enters_a_stream(x):
    with side:
        return x.clone()


def records_an_event(x):
    event = torch.cuda.Event()
    event.record()
    side.wait_event(event)
    event.wait(side)
    event.synchronize()
    return x.clone()


def asks_a_stream_for_an_event(x):
    side.wait_event(torch.cuda.current_stream().record_event())
    return x.clone()


def synchronizes_a_stream(x):
    side.synchronize()
    return x.clone()


def synchronizes_the_gpu(x):
    torch.cuda.synchronize()
    return x.clone()


def synchronizes_the_accelerator(x):
    torch.accelerator.synchronize()
    return x.clone()


def reduces(x):
    with torch.cuda.stream(side):
        dist.all_reduce(x)
    return x


for function in [
    joins_streams,
    enters_a_stream,
    records_an_event,
    asks_a_stream_for_an_event,
    synchronizes_a_stream,
    synchronizes_the_gpu,
    synchronizes_the_accelerator,
    reduces,
]:
    value = on_gpu(3)
    torch.cuda.synchronize()
    try:
        value = torch.compile(function, backend="eager", fullgraph=True)(value)
        torch.cuda.synchronize()
        outcome = int(value.item())
    except torch._dynamo.exc.TorchDynamoException as error:
        outcome = type(error).__name__
    say(f"RESULT {function.__name__}_{outcome}")
finish()
