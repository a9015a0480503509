"""Uses DDP in many correct ways, one after another."""

import contextlib
import io

import torch
from support.prelude import build, result, start, step
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self, skips=False, reentrant=None):
        super().__init__()
        self.a, self.norm, self.b = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.skips, self.reentrant = skips, reentrant

    def forward(self, x):
        x = self.norm(self.a(x))
        if self.reentrant is not None:
            return checkpoint(self.b, x, use_reentrant=self.reentrant)
        return x if self.skips else self.b(x)


rank = start()
hooked = build(Net())
hooked[0].register_comm_hook(None, default_hooks.allreduce_hook)
variants = [
    build(Net()),
    hooked,
    build(Net(skips=rank == 1), find_unused_parameters=True),
    build(Net(reentrant=True)),
    build(Net(reentrant=False)),
    build(Net(), gradient_as_bucket_view=True, bucket_cap_mb=0.0001),
]
for model, optimizer in variants:
    for i in range(4):
        with model.no_sync() if i == 1 else contextlib.nullcontext():
            step(model, optimizer)
    with model.join():
        for _ in range(1 + 2 * rank):
            step(model, optimizer)
    result(*model.parameters())
static, optimizer = build(Net(skips=True), static_graph=True)
for _ in range(4):
    step(static, optimizer)

first, second = build(nn.Linear(4, 4))[0], build(nn.Linear(4, 1, bias=False))[0]
for _ in range(200):
    second(first(torch.randn(2, 4))).sum().backward()
(first(torch.ones(4)) + first(torch.zeros(4))).sum().backward()
torch.autograd.backward([first(torch.ones(4)).sum(), second(torch.ones(4)).sum()])
halves = first(torch.ones(4)).view(2, 2).sum(1).unbind()
halves[1].register_hook(lambda gradient: None if gradient is None else gradient * 3)
halves[1].backward(retain_graph=True)
with first.no_sync():
    (first(torch.ones(4)).sum() + halves[0]).backward()
critic = build(nn.Linear(4, 1))[0].requires_grad_(False)
critic(first(torch.ones(4))).sum().backward()
saved = io.BytesIO()
torch.save(first, saved)
assert b"ddpguard" not in saved.getvalue()
result(*static.parameters(), first.module.weight.grad, torch.rand(1))
