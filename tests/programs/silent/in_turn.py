"""Runs the named functions of a module one after another, each as a job with its own run folder.

They share their processes, since starting those takes far longer than training.
"""

import contextlib
import gc
import os
import runpy
from pathlib import Path

import torch
import torch.distributed as dist

import ddpguard

with contextlib.suppress(ImportError):
    import torch._dynamo  # naming it here makes the launcher import it once for all ranks


def run_all(module, names):
    programs, rank = runpy.run_path(module), int(os.environ["RANK"])
    for name in names:
        ddpguard.install(dir=name)
        store = f"file://{Path.cwd()}/{name}.store"
        dist.init_process_group("gloo", store, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
        torch.manual_seed(rank)
        kept = programs[name](rank)
        dist.barrier()
        dist.destroy_process_group()
        del kept
        gc.collect()


run_all(os.environ["TEST_MODULE"], os.environ["TEST_FUNCTIONS"].split())
