"""Rank 0 sets up only once the test has made the file `go`."""

import os

from support.prelude import start, wait_for_file

if os.environ["RANK"] == "0":
    wait_for_file("go")
start()
