"""Rank 1 raises before it sets up."""

import os
from pathlib import Path

from support.prelude import start

if os.environ["RANK"] == "1":
    Path("no-such-config").read_text()  # here
start()
