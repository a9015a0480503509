"""Asserts that the stand-in GPUs behave as the other tests assume. Runs unguarded, on 3 ranks."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support import nccl
from support.nccl import on_gpu
from support.prelude import build, say, signal_file, step, wait_for_file
from torch import nn

LARGE = 1 << 16


def has_ended(seconds=0.3):
    event = torch.cuda.current_stream().record_event()
    time.sleep(seconds)
    return event.query()


def meet(name):
    signal_file(f"{name}.{rank}")
    for other in range(3):
        wait_for_file(f"{name}.{other}")


def in_turn(name, order, call):
    """Let each rank finish `call` before the next one makes it."""
    if rank != order[0]:
        wait_for_file(f"{name}.{order[order.index(rank) - 1]}")
    call()
    torch.cuda.synchronize()
    signal_file(f"{name}.{rank}")


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def seconds_of(function, *arguments):
    began = time.monotonic()
    function(*arguments)
    return time.monotonic() - began


def training_and_objects():
    model, optimizer = build(nn.Linear(4, 1).cuda())
    for _ in range(3):
        step(model, optimizer)
    gathered, sent, scattered = [None] * 3, [rank, "x" * rank, "end"], [None]
    dist.all_gather_object(gathered, "x" * rank)
    dist.broadcast_object_list(sent, 2)
    dist.scatter_object_list(scattered, gathered, 0)
    assert (gathered, sent, scattered) == (["", "x", "xx"], [2, "xx", "end"], ["x" * rank])
    assert nccl.gpus_with_context() == [rank]


def small_calls_need_only_their_sources():
    value = on_gpu(rank + 1)
    in_turn("broadcast", [1, 2, 0], lambda: dist.broadcast(value, 1))
    in_turn("reduce", [1, 2, 0], lambda: dist.reduce(value, 0))
    assert value.item() == (6 if rank == 0 else 2)


def large_calls_need_everyone():
    if rank != 2:
        dist.broadcast(on_gpu(count=LARGE), 0)
        assert not has_ended()
    meet("large")
    if rank == 2:
        dist.broadcast(on_gpu(count=LARGE), 0)
    torch.cuda.synchronize()


def held_queries():
    event = torch.cuda.current_stream().record_event()
    nccl.hold_queries(999)
    event.query()  # the main thread is spared
    nccl.hold_queries(0.3)
    assert seconds_of(in_thread, event.query) >= 0.3
    nccl.hold_queries(0)


def capture(meanwhile):
    graph, value = torch.cuda.CUDAGraph(), on_gpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        assert torch.cuda.is_current_stream_capturing()
        dist.all_reduce(value + 1)
        meanwhile()
        graph.capture_end()
    graph.replay()


def graphs():
    def refused_query():
        with pytest.raises(RuntimeError):
            event.query()

    event = torch.cuda.current_stream().record_event()
    capture(lambda: in_thread(event.query))
    torch.cuda.synchronize()
    dist.group.WORLD._wait_for_pending_works()  # or NCCL's watchdog would query their events
    os.environ["STANDIN_STRICT_CAPTURE"] = "1"
    capture(lambda: None)
    with pytest.raises(RuntimeError, match="previous error during capture"):
        capture(lambda: in_thread(refused_query))


def cut_link():
    if rank == 1:
        nccl.cut_link()
    dist.all_reduce(on_gpu())
    meet("cut")
    assert not has_ended()


def failed_gpu():
    event, value = torch.cuda.current_stream().record_event(), on_gpu()
    nccl.fail_gpu()
    for call in event.query, event.record, torch.cuda.synchronize, value.item, value.neg_:
        with pytest.raises(RuntimeError, match="illegal memory access"):
            call()


os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"  # or the watchdog aborts at the failed GPU
rank = nccl.start_nccl()
training_and_objects()
small_calls_need_only_their_sources()
large_calls_need_everyone()
held_queries()
graphs()
cut_link()
failed_gpu()
say("RESULT passed")
meet("end")
os._exit(0)  # nothing can be torn down on a failed GPU
