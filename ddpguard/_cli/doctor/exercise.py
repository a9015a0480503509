"""Runs one rank of the doctor's all-reduce, in a process of its own that can be killed."""

from __future__ import annotations

import json
import os
import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from ddpguard._capture import torch_compat
from ddpguard._cli.doctor.allreduce import DONE, SETTING_UP

_ROUNDS = 5
_ELEMENTS = {"nccl": 16 << 20, "gloo": 2 << 20}


def _say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _versions_by_host(rank: int, world: int) -> dict[str, str]:
    """Map each set of versions to a host. It uses the store, as object collectives unpickle."""
    store = torch_compat.default_store()
    mine = ", ".join(map(" ".join, torch_compat.versions().items()))
    store.set(f"ddpguard/doctor/{rank}", f"{socket.gethostname()}\n{mine}")
    is_reporter = os.environ.get("LOCAL_RANK", "0") == "0"
    texts = (store.get(f"ddpguard/doctor/{n}") for n in (range(world) if is_reporter else ()))
    pairs = (text[:500].decode(errors="replace").partition("\n") for text in texts)
    return {versions: host for host, _, versions in pairs}


def main(backend: str, method: str, seconds: float) -> None:
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if backend == "nccl":
        local_rank = int(os.environ.get("LOCAL_RANK") or 0)
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    _say(stage=SETTING_UP)
    dist.init_process_group(backend, method, timedelta(seconds=seconds), world, rank)
    versions = _versions_by_host(rank, world)
    _say(stage="the first all-reduce")
    tensor = torch.ones(_ELEMENTS[backend], device=device)
    dist.all_reduce(tensor)
    is_right = bool((tensor == world).all())
    _say(stage="the timed all-reduces")
    began = time.perf_counter()
    for _ in range(_ROUNDS):
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    tensor[0].item()
    rate = _ROUNDS * tensor.numel() * tensor.element_size() / (time.perf_counter() - began)
    _say(stage=DONE, is_right=is_right, rate=rate, versions=versions)
    dist.destroy_process_group()
