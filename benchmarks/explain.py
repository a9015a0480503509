"""Time and memory of `ddpguard explain` on large logs that end in a watchdog timeout.

python benchmarks/explain.py [--megabytes 1000] [KIND...]
"""

from __future__ import annotations

import argparse
import base64
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Callable

TIMEOUT = (
    "[rank1]:[E ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=90, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) "
    "ran for 600020 milliseconds before timing out.\n"
)
HANDLED = (
    'Traceback (most recent call last):\n  File "data.py", line 9, in load\n    return read(path)\n'
    "OSError: cannot read sample {}\n"
)
WORDS = [word for word in json.__doc__.split() + argparse.__doc__.split() if word.isalpha()]
MEGABYTE = 1_000_000


def training(step: int) -> str:
    return (
        f"2031-05-04 10:22:31 INFO [rank{step % 8}]: step {step} loss {random.random():.4f} "
        "lr 1e-4\n"
    )


def progress_bar(step: int) -> str:
    bar = "█" * (step % 20)
    return f"\r\x1b[32mEpoch 3\x1b[0m: {step % 100}%|{bar:20}| {step}/90000 [01:02<03:04, 5.1it/s]"


KINDS: dict[str, Callable[[int], str]] = {
    "training": training,
    "one-line": lambda step: training(step).replace("\n", " "),
    "progress-bars": progress_bar,
    "prose": lambda _: " ".join(random.choices(WORDS, k=20)) + "\n",
    "no-spaces": lambda _: base64.b64encode(os.urandom(300)).decode(),
    "tracebacks": lambda step: HANDLED.format(step) + training(step),
    "timeouts": lambda step: TIMEOUT.replace("=90", f"={90 + step}"),
}


def write_log(path: Path, line: Callable[[int], str], megabytes: int) -> None:
    chunk = bytearray()
    step = 0
    while len(chunk) < 4 * MEGABYTE:
        chunk += line(step).encode()
        step += 1
    with path.open("wb") as log:
        while log.tell() < megabytes * MEGABYTE:
            log.write(chunk)
        log.write(TIMEOUT.encode())


def measure(path: Path) -> str:
    start = time.monotonic()
    command = [sys.executable, "-m", "ddpguard", "explain", "--json", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    codes = ", ".join(finding["code"] for finding in json.loads(output)["findings"])
    return (
        f"{time.monotonic() - start:6.1f} s wall {usage.ru_utime + usage.ru_stime:6.1f} s CPU "
        f"{usage.ru_maxrss * 1024 / MEGABYTE:5.0f} MB  {codes or 'no findings'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--megabytes", type=int, default=1000)
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"no such kind: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for kind in arguments.kinds or KINDS:
            write_log(path, KINDS[kind], arguments.megabytes)
            print(f"{kind:14}{measure(path)}", flush=True)


if __name__ == "__main__":
    main()
