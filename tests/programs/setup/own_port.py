"""Sets up on a port of its own, where torchrun serves no store."""

import os

from support.prelude import start

url = f"tcp://127.0.0.1:{os.environ['SPARE_PORT']}"
start(init_method=url, rank=int(os.environ["RANK"]), world_size=2)  # here
