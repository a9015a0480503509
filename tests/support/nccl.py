"""Lets the ranks of a test's program use NCCL on one GPU."""

import os

import torch
import torch.distributed as dist

from support.prelude import start


def ones(count=1):
    return torch.ones(count, device="cuda")


def start_nccl(**arguments):
    """Set up NCCL, make a first call, and return the rank."""
    # NCCL lets ranks share a GPU if it takes them for different hosts. They talk over loopback.
    os.environ["NCCL_HOSTID"] = "host" + os.environ["RANK"]
    torch.cuda.set_device(0)
    rank = start("nccl", **arguments)
    dist.all_reduce(ones())
    return rank
