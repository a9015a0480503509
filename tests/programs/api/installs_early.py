"""Installs the guard, with a setting, before torch is imported."""

import sys

import ddpguard

ddpguard.install(dir="chosen")
assert "torch" not in sys.modules

from torch.distributed import barrier, init_process_group  # noqa: E402

init_process_group("gloo", rank=0, world_size=1)
barrier()
