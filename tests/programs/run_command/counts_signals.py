"""Writes down the signals that it gets, and exits with status 7. It does not use torch."""

import signal
import sys
import time
from pathlib import Path

if "--on-a-terminal" in sys.argv:
    assert sys.stderr.isatty() and sys.stdin.isatty()
count = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: count.append(number))
open("ready", "w").close()
print("ready", flush=True)
while not count:
    time.sleep(0.01)
time.sleep(0.5)
Path("signals").write_text(repr(count))
sys.exit(7)
