"""The faulty job of `make demo-nccl`."""

import sys
from pathlib import Path

import pytest
from support.jobs import DDPGUARD
from support.ports import free_port

EXAMPLE = Path(__file__).parents[2] / "examples" / "two_groups.py"

pytestmark = pytest.mark.standin


def test_the_demo_deadlocks_with_its_bug(jobs, gpus):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master_port={free_port()}"]
    command = [*DDPGUARD, "run", "--", *torchrun, "--nproc_per_node=4", EXAMPLE, "--bug"]
    job = jobs.command(command, gpus(4)).wait()
    job.verdict("deadlock", None, "ranks 2-3")
    assert "step 2: total loss 1.33" in job.output
