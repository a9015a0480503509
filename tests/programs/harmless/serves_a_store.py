"""Serves a store, and does nothing else."""

import os
import time

import torch.distributed as dist

store = dist.TCPStore("127.0.0.1", int(os.environ["STORE_PORT"]), 1, True)
print("up", flush=True)
time.sleep(999)
