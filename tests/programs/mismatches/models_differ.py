"""Rank 2 builds a model that differs in the way that the variant names."""

from collections import OrderedDict

import torch
from support.prelude import build, start, step, variant
from torch import nn

rank = start()
layers = [("a", nn.Linear(4, 4)), ("b", nn.Linear(4, 4))]
if rank == 2:
    if variant() == "extra_layer":
        layers.append(("head", nn.Linear(4, 4)))
    elif variant() == "reversed":
        layers.reverse()
    elif variant() == "extra_buffer":
        layers[0][1].register_buffer("mean", torch.ones(3))
step(*build(nn.Sequential(OrderedDict(layers))))  # here
