"""Reads the dumps of Flight Recorder that a job has left."""

import io
import pickle
import subprocess
import sys

import pytest
import torch

from support.jobs import LIMIT, PROGRAMS

FAILS = PROGRAMS / "flight_recorder" / "fails.py"
needs_gloo_recorder = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"),
    reason="this torch has no Flight Recorder for gloo",
)


class _PlainData(pickle.Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(f"the dump names {module}.{name}")


def load(data):
    return _PlainData(io.BytesIO(data)).load()


def saved(job):
    """Return the paths of the job's dumps, by their names."""
    paths = job.folder.glob("ddpguard-runs/*/attempt-*/flight-recorder/*/*")
    return {path.name: path for path in sorted(paths)}


def analyse(*arguments):
    """Return what torch's own analyser says. It may unpickle only what `load` has accepted."""
    for path in arguments[0].rglob("*_rank_*"):
        load(path.read_bytes())
    command = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr
