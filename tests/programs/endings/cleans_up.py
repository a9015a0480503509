"""Rank 1 raises in training. The variant is the way in which the script cleans up."""

import sys

import torch.distributed as dist
from support.prelude import build, start, step, variant


def train():
    for i in range(20):
        if rank == 1 and i == 5:
            {}["label"]  # here
        step(model, optimizer)


rank = start()
model, optimizer = build()
if variant() == "finally_pass":
    try:
        train()
    finally:
        pass
elif variant() == "finally_barrier":
    try:
        train()
    finally:
        dist.barrier()
elif variant() == "finally_destroy":
    try:
        train()
    finally:
        dist.destroy_process_group()
elif variant() == "except_exit":
    try:
        train()
    except KeyError:
        sys.exit(1)
elif variant() == "except_destroy":
    try:
        train()
    except KeyError:
        dist.destroy_process_group()
