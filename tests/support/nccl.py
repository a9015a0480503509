"""Lets a test's program use NCCL: rank n on stand-in GPU n, or all ranks on one real GPU."""

import ctypes
import os

import torch
import torch.distributed as dist

from support.prelude import start

ON_STANDIN = "STANDIN_GPUS" in os.environ
CYCLES_PER_SECOND = 2e9  # of a real GPU, roughly


def own_gpu():
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) if ON_STANDIN else 0)


def on_gpu(value=1.0, count=1):
    """Make a float32 tensor on this rank's GPU, without waiting for the GPU."""
    if ON_STANDIN:  # its kernels compute nothing, so values are copied in
        return torch.full((count,), float(value)).to(own_gpu(), non_blocking=True)
    return torch.full((count,), float(value), device=own_gpu())


def start_nccl(eager=False, set_device=True, warm=True, **arguments):
    """Set up NCCL, and return the rank.

    With `eager`, the communicator is made at once, and groups by splitting it. With `warm`, a
    first all-reduce is queued.
    """
    if ON_STANDIN:
        _count_on_host()
    else:
        # NCCL lets ranks share a GPU if it takes them for different hosts. They use loopback.
        os.environ["NCCL_HOSTID"] = "host" + os.environ["RANK"]
    if set_device:
        torch.cuda.set_device(own_gpu())
    if eager:
        arguments["device_id"] = own_gpu()
    rank = start("nccl", **arguments)
    if warm:
        dist.all_reduce(on_gpu())
    return rank


def busy_gpu(seconds):
    """Queue a kernel of that length on the current stream."""
    if ON_STANDIN:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        ctypes.CDLL(None).standin_kernel(stream, ctypes.c_double(seconds))
    else:
        torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))


def _count_on_host():
    """Move the sums of sizes in object collectives to the CPU, since the stand-in cannot add."""
    from torch.utils._pytree import tree_leaves, tree_map_only  # old torch lacks them

    def on_host(function):
        def call(*args, **kwargs):
            tensors = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
            if kwargs or not tensors or any(tensor.dtype != torch.int64 for tensor in tensors):
                return function(*args, **kwargs)
            copies = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
            return function(*copies).to(tensors[0].device)

        return call

    for owner, names in (torch, ["sum", "cat"]), (torch.Tensor, ["__gt__", "__radd__"]):
        for name in names:
            setattr(owner, name, on_host(getattr(owner, name)))
