import sys
from pathlib import Path

import pytest
from support.jobs import DDPGUARD
from support.ports import free_port
from support.versions import needs_package

EXAMPLES = Path(__file__).parents[2] / "examples"


def torchrun(jobs, name, *arguments, flags=()):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        f"--master_port={free_port()}",
    ]
    command = [*DDPGUARD, "run", *flags, "--", *launcher, EXAMPLES / name, *arguments]
    return jobs.command(command, script=EXAMPLES / name).wait()


@needs_package("sklearn")
def test_the_demo(jobs):
    torchrun(jobs, "digits.py", "--bug").verdict("collective-mismatch", [0], "`if rank == 0`")
    assert "epoch 4" in torchrun(jobs, "digits.py").assert_healthy().output


@pytest.mark.slow
def test_the_stalled_loader(jobs):
    torchrun(jobs, "reports/stalled_loader.py", flags=["--timeout=5"]).verdict("rank-stalled", [1])
