"""Sets up only if it is given the option `--local_rank`."""

import argparse

import torch.distributed as dist
from support.prelude import start

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, default=-1)
if parser.parse_args().local_rank != -1:  # here
    start()
dist.barrier()
