"""Mismatches in its first attempt, and counts the jobs in the store in its second."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from support.prelude import say, start

rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
store = dist.TCPStore(
    os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), 2, False, wait_for_workers=False
)
start(store=dist.PrefixStore(attempt, store), rank=rank, world_size=2)
dist.barrier()
if attempt == "0" and rank == 1:
    dist.broadcast(torch.ones(1), 0)
while attempt == "1" and not any(
    '"joined"' in f.read_text() for f in Path().glob("ddpguard-runs/*/attempt-2/events.jsonl")
):
    time.sleep(0.02)
dist.barrier()
if hasattr(store, "list_keys") and rank == 0:
    names = {key.split("/")[1] for key in store.list_keys() if key.startswith("ddpguard/")}
    say(f"jobs in the store: {len(names - {'lead'})}")
dist.barrier()
