"""Asks for NCCL, which needs a GPU."""

from support.prelude import start

start("nccl")  # here
