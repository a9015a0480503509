"""Trains under torch's modes, and reports whatever the guard could have disturbed."""

import weakref

import torch
import torch.distributed as dist
from support.prelude import build, result, start
from torch.utils._python_dispatch import TorchDispatchMode


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **(kwargs or {}))


start()
torch.use_deterministic_algorithms(True)
torch.set_default_dtype(torch.float64)
model, optimizer = build()
with Counting() as counting, torch.autograd.detect_anomaly(check_nan=False):
    for batch in torch.utils.data.DataLoader(torch.randn(40, 4), 4):
        loss = model(batch).sum()
        with torch.device("meta"):
            loss.backward()
        optimizer.step()
kept, batch, loss = weakref.ref(batch), None, None
with torch.inference_mode():
    dist.destroy_process_group()
result(torch.tensor([counting.count, kept() is None]), torch.rand(2), *model.parameters())
