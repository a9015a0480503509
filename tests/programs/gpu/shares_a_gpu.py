"""Puts all its NCCL ranks on the first GPU."""

from support.prelude import build, start
from torch import nn

start("nccl")
build(nn.Linear(4, 4).cuda(0))  # here
