"""Sets the visible devices and forks, each at a time when that is harmless."""

import os
import subprocess

import torch
from support.prelude import say, start

os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["RANK"]  # after the import, before any use
start("nccl")
torch.cuda.set_device(0)
say(torch.cuda.get_device_name(0))
list(torch.utils.data.DataLoader(range(4), num_workers=1))  # it forks after CUDA
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # for a child
subprocess.run(["true"])
