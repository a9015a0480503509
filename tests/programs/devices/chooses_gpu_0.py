"""Chooses the first GPU, and sets up NCCL."""

import torch
from support.prelude import start

torch.cuda.set_device(0)  # here
start("nccl")
