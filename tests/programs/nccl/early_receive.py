"""Rank 0 posts a receive that rank 1 answers only after an all-reduce, for which rank 0 is late.

The receive and the all-reduce are in different streams, and the host never waits for the first.
"""

import contextlib
import time

import torch
import torch.distributed as dist
from support.nccl import busy_gpu, connect_pair, finish, late_gpu, late_host, on_gpu, start_nccl

rank = start_nccl()
side = torch.cuda.Stream()
busy_gpu(0)
connect_pair()


def receive_on_the_side(message, total):
    with torch.cuda.stream(side):
        dist.recv(message, 1)
    late_host()
    dist.all_reduce(total)


def read_on_the_side(message, total):
    dist.recv(message, 1)
    with torch.cuda.stream(side):
        late_gpu()
        total.item()
        dist.all_reduce(total)


@contextlib.contextmanager
def on_the_side():
    with side:
        yield


def read_in_a_backward_hook(message, total):
    def read(_):
        torch.cuda.current_stream().synchronize()  # the guard now knows autograd's thread
        late_gpu()
        total.item()

    with torch.cuda.stream(side):
        doubled = on_gpu().requires_grad_() * 2
        doubled.register_hook(read)
        doubled.sum().backward(retain_graph=True)  # a real GPU loads the kernels now
    dist.recv(message, 1)
    with torch.cuda.stream(side):
        doubled.sum().backward()
        dist.all_reduce(total)


def read_after_entering_the_stream(message, total):
    dist.recv(message, 1)
    with on_the_side():
        late_gpu()
        total.item()
        dist.all_reduce(total)


def read_host_memory(message, total):
    dist.recv(message, 1)
    flag, deadline = torch.ones(1), time.monotonic() + 2
    while time.monotonic() < deadline:
        flag.item()
    with torch.cuda.stream(side):
        dist.all_reduce(total)


reads = read_on_the_side, read_after_entering_the_stream, read_in_a_backward_hook, read_host_memory
for way in (receive_on_the_side, *reads):
    message, total = on_gpu(rank), on_gpu()
    torch.cuda.synchronize()
    if rank == 0:
        way(message, total)
    else:
        dist.all_reduce(total)
        total.item()
        dist.send(message, 0)
    torch.cuda.synchronize()
    assert (message.item(), total.item()) == (1, 2)
finish()
