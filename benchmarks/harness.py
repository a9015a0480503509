"""Starts the benchmarks' jobs, one process for each rank, over loopback."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.ports import free_port

WORKLOAD = Path(__file__).with_name("workload.py")
RANKS = 1 if os.environ.get("BENCH_GPU") else 2
VARIANTS = {
    "unguarded": {},
    "again": {},  # unguarded once more: its ratio is the method's own noise
    "guarded": {"BENCH_GUARD": "1"},
    "DETAIL": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"},
}


def _numbers(lines):
    return [float(word) for word in lines[0].split()] if all(lines) else None


class Job(contextlib.AbstractContextManager):
    """With `hosts`, each rank has a run folder and a monitor of its own, as on separate hosts."""

    program = WORKLOAD

    def __init__(self, task, variant, ranks=2, hosts=False, stderr=subprocess.DEVNULL, **env):
        self._folder, self._tag = tempfile.TemporaryDirectory(), uuid.uuid4().hex
        self.folder = Path(self._folder.name)
        common = {
            **os.environ,
            **VARIANTS[variant],
            **env,
            "BENCH_TAG": self._tag,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(ranks),
            "OMP_NUM_THREADS": "1",
            # Freed tensors stay in the process, as on a GPU; page faults would swamp the timings.
            "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
            "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
            "RES_OPTIONS": "attempts:0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.ranks = [
            subprocess.Popen(
                [sys.executable, self.program, task],
                env={**common, "RANK": str(n), "DDPGUARD_DIR": f"{self.folder}/{n * hosts}"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )
            for n in range(ranks)
        ]

    def read(self):
        """Rank 0's next line as numbers; None if the job has crashed."""
        return _numbers([rank.stdout.readline() for rank in self.ranks])

    def ask_all(self, request):
        for rank in self.ranks:
            print(request, file=rank.stdin, flush=True)
        return [rank.stdout.readline() for rank in self.ranks]

    def ask(self, request):
        return _numbers(self.ask_all(request))

    def processes(self):
        """The ranks and their monitor."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += [process] if process.environ().get("BENCH_TAG") == self._tag else []
        return found

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for rank in self.ranks:
            rank.wait()
        self._folder.cleanup()


def spread(values, unit="", digits=3):
    """The median, and the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"
