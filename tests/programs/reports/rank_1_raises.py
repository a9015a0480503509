"""Rank 1 raises while rank 0 is in a barrier."""

import torch.distributed as dist
from support.prelude import start

1 / 0 if start() else dist.barrier()
