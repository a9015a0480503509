"""Trains on the same data on all ranks, and never ends."""

import torch
from support.prelude import build, start, step

start()
model, optimizer = build()
torch.manual_seed(0)
while True:
    step(model, optimizer)  # here
