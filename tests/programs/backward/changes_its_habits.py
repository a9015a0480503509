"""Runs a different kind of backward pass after every 20 plain steps."""

import threading
import weakref

import torch
from support.prelude import build, result, start, step
from torch import nn
from torch.utils.checkpoint import checkpoint

rank = start()
model, optimizer = build()


def lets_go_of_batch_and_loss():
    batch = torch.randn(4, 4)
    loss = model(batch).sum()
    loss.backward()
    known = [weakref.ref(batch), weakref.ref(loss)]
    del batch, loss
    assert [each() for each in known] == [None, None]


def accumulates():
    with model.no_sync():
        model(torch.randn(4, 4)).sum().backward()
    model(torch.randn(4, 4)).sum().backward()


def has_a_pass_of_its_own_in_between():
    loss = model(torch.randn(4, 4)).sum()
    torch.ones(1, requires_grad=True).sum().backward()
    loss.backward()


def reduces_in_a_nested_pass():
    net = model.module
    net.forward = lambda x: checkpoint(
        lambda x: nn.Sequential.forward(net, x), x, use_reentrant=True
    )
    model(torch.randn(4, 4, requires_grad=True)).sum().backward()
    del net.forward


def trains_in_another_thread():
    thread = threading.Thread(target=step, args=(model, optimizer))
    thread.start()
    thread.join()


def has_uneven_inputs():
    with model.join():
        for _ in range(1 + 2 * rank):
            step(model, optimizer)


def trains_another_model():
    step(*build())


for habit in (
    lets_go_of_batch_and_loss,
    accumulates,
    has_a_pass_of_its_own_in_between,
    reduces_in_a_nested_pass,
    trains_in_another_thread,
    has_uneven_inputs,
    trains_another_model,
):
    for _ in range(20):
        step(model, optimizer)
    habit()
result(*model.parameters())
