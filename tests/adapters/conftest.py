import re
import sys
from pathlib import Path

import pytest
from support.ports import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"


class Example:
    def __init__(self, jobs, name, torchrun):
        self._jobs, self.path, self._torchrun = jobs, EXAMPLES / f"{name}_example.py", torchrun

    def run(self, *arguments, env=None):
        launcher = [
            "-m",
            "torch.distributed.run",
            "--nproc_per_node=2",
            f"--master_port={free_port()}",
        ]
        command = [sys.executable, *(launcher if self._torchrun else []), self.path, *arguments]
        return self._jobs.command(
            command, {"CUDA_VISIBLE_DEVICES": "", **(env or {})}, self.path
        ).wait()

    def assert_results_are_unchanged(self, *arguments, between=lambda: None):
        bare = self.run(*arguments, env={"DDPGUARD_DISABLE": 1})
        between()
        guarded = self.run(*arguments).assert_healthy()
        figures = [
            sorted(re.findall(r"(?:error|worst) -?\d+\.\d+", job.output)) for job in (bare, guarded)
        ]
        assert figures[0] == figures[1] != []


@pytest.fixture
def example(jobs):
    return lambda name, torchrun=True: Example(jobs, name, torchrun)
