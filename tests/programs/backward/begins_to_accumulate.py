"""Begins to accumulate gradients after a thousand steps."""

import torch
from support.prelude import build, result, start

start()
model, optimizer = build()
for number in range(1160):
    if number < 1040 or number % 2:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    model(torch.randn(4, 4)).sum().mul(0.001).backward()
result(*model.parameters())
