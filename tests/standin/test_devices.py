"""The device rules against a real CUDA build of torch, on the stand-in GPUs."""

import sys
from pathlib import Path

import pytest
from support.jobs import DDPGUARD, PROGRAMS
from support.ports import free_port
from support.versions import TORCH

HERE = PROGRAMS / "devices"

pytestmark = pytest.mark.standin
EXAMPLES = Path(__file__).parents[2] / "examples" / "reports"


def example(jobs, name, env, ranks=0):
    torchrun = [
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={ranks}",
        f"--master_port={free_port()}",
    ]
    command = [sys.executable, *(torchrun if ranks else []), EXAMPLES / name]
    return jobs.command([*DDPGUARD, "run", "--", *command], env, EXAMPLES / name).wait()


def test_the_fork_example(jobs, gpus):
    example(jobs, "fork_after_cuda.py", gpus(2)).verdict("cuda-before-fork", None, "spawn")


def test_the_visibility_example(jobs, gpus):
    job = example(jobs, "visibility_set_late.py", gpus(4))
    if TORCH <= (2, 3):
        job.verdict("visible-devices-changed", [0], "device < num_gpus")
    else:
        job.warning("visible-devices-changed", [0])
        assert "Stand-in GPU 0" in job.output


def test_the_local_rank_example(jobs, gpus):
    job = example(jobs, "all_ranks_on_gpu_0.py", gpus(2), ranks=2)
    job.verdict("device-shared", [0, 1], "LOCAL_RANK=1", "GPU-00000000")


def test_the_too_few_gpus_example(jobs, gpus):
    job = example(jobs, "too_few_gpus.py", gpus(1, CUDA_VISIBLE_DEVICES="0,1"), ranks=2)
    job.verdict("too-few-devices", None, "CUDA_VISIBLE_DEVICES is '0,1'")


@pytest.mark.parametrize("mode", ["run", "api"])
def test_another_library_starts_the_driver(jobs, gpus, mode):
    job = jobs.run(HERE / "driver_before_fork.py", mode=mode, launcher="python", env=gpus(1))
    job.verdict("cuda-before-fork", [0])


def test_correct_uses_stay_quiet(jobs, gpus):
    job = jobs.run(HERE / "correct_uses.py", env=gpus(2))
    assert (job.status, job.report().findings) == (0, [])
    assert "Stand-in GPU 0" in job.output and "Stand-in GPU 1" in job.output


def test_a_gpu_that_is_nearly_full(jobs, gpus):
    job = jobs.run(HERE / "chooses_gpu_0.py", 1, env=gpus(1, STANDIN_USED_GIB=15))
    job.warning("device-memory-low", [0], "15.0 GiB")
