import json
import sys

from support.jobs import DDPGUARD
from support.ports import free_port

ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def checks(job):
    (line,) = [line for line in job.output.splitlines() if line.startswith('{"schema"')]
    return {check["name"]: check for check in json.loads(line)["checks"]}


def test_it_runs_a_real_all_reduce(jobs):
    job = jobs.command([*DDPGUARD, "doctor"], ON_CPU).wait()
    assert job.status == 0
    assert "pass  all-reduce     gloo, 2 ranks: correct" in job.output and "GB/s" in job.output


def test_under_a_launcher_it_joins_the_launchers_ranks(jobs):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=3",
        f"--master_port={free_port()}",
    ]
    job = jobs.command([*launcher, "-m", "ddpguard", "doctor", "--json"], ON_CPU).wait()
    assert job.status == 0
    assert checks(job)["all-reduce"]["detail"].startswith("gloo, 3 ranks: correct")


def test_a_rank_that_never_comes_fails_at_the_deadline(jobs):
    place = {"RANK": 0, "WORLD_SIZE": 2, **ON_CPU}
    job = jobs.command([*DDPGUARD, "doctor", "--json", "--timeout=3"], place).wait()
    assert (job.status, checks(job)["all-reduce"]["status"]) == (1, "fail")
    assert "after 3 s" in checks(job)["all-reduce"]["detail"]
