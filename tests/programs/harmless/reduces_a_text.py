"""Reduces a tensor whose bytes spell a text that the source does not hold."""

import torch
import torch.distributed as dist
from support.prelude import start

start()
dist.all_reduce(torch.tensor(list(b"TENSOR-CONTENTS".lower()), dtype=torch.uint8))
