"""Runs a helper process that imports torch and raises."""

import subprocess
import sys

import torch.distributed as dist
from support.prelude import start

start()
dist.barrier()
assert subprocess.run([sys.executable, "-c", "import torch; 1 / 0"], capture_output=True).returncode
