"""Faults of launch and rendezvous, in real processes."""

import socket

import pytest
from support.jobs import PROGRAMS
from support.ports import free_port
from support.versions import needs_torch

HERE = PROGRAMS / "setup"


def places(*pairs):
    return [{"RANK": rank, "WORLD_SIZE": size} for rank, size in pairs]


@pytest.mark.parametrize("mode", ["run", "api"])
def test_no_launcher(jobs, mode):
    jobs.run(HERE / "plain.py", [{}], mode).verdict("launch-env-invalid", None, "RANK", "torchrun")


@pytest.mark.parametrize(
    ("ranks", "code", "culprits"),
    [
        (places((1, 2), (2, 2)), "launch-env-invalid", [2]),
        (places(("one", 1)), "launch-env-invalid", None),
        (places((0, 3), (1, 3), (1, 3)), "rank-duplicate", [1]),
        (places((0, 3), (1, 4), (2, 3)), "world-size-mismatch", [1]),
    ],
)
def test_wrong_variables(jobs, ranks, code, culprits):
    jobs.run(HERE / "plain.py", ranks).verdict(code, culprits)


def test_a_taken_port_names_its_owner(jobs):
    with socket.create_server(("", 0)) as server:
        job = jobs.run(HERE / "plain.py", 1, env={"MASTER_PORT": server.getsockname()[1]})
    job.verdict("port-in-use", [0], "python")


def test_a_backend_that_is_not_built_in(jobs):
    job = jobs.run(HERE / "asks_for_nccl.py", 1, env={"CUDA_VISIBLE_DEVICES": ""})
    job.verdict("backend-unavailable", [0], "gloo")


def test_a_late_rank_is_a_warning_that_shows_its_line(jobs):
    job = jobs.start(HERE / "rank_1_is_late.py", launcher="run", flags=["--warn-after=4"]).wait_for(
        "warning[rank-missing]"
    )
    (jobs.folder / "go").touch()
    job.wait().warning("rank-missing", [1])


def test_a_rank_that_never_starts(jobs):
    job = jobs.run(HERE / "plain.py", places((0, 3), (1, 3)), flags=["--timeout=3"])
    job.verdict("rank-missing", [2])


def test_nobody_serves_the_store(jobs):
    job = jobs.run(HERE / "plain.py", places((1, 2)), flags=["--timeout=3"])
    job.verdict("store-unreachable", [0])


def test_a_rank_that_raises_before_set_up(jobs):
    jobs.run(HERE / "raises_first.py", launcher="run").verdict("rank-raised", [1], "no-such-config")


def test_a_port_of_its_own_under_torchrun(jobs):
    job = jobs.run(HERE / "own_port.py", launcher="run", env={"SPARE_PORT": free_port()})
    job.verdict("store-unreachable", None, "env://")


def test_torchrun_passes_no_local_rank_option(jobs):
    job = jobs.run(HERE / "local_rank_option.py", launcher="run")
    job.verdict("local-rank-ignored", None, "LOCAL_RANK")


@needs_torch(2, 0)
def test_the_old_launcher_spells_it_with_a_dash(jobs):
    job = jobs.run(HERE / "local_rank_option.py", launcher="launch")
    job.verdict("local-rank-ignored", None, "--local-rank")


def test_a_new_group_with_a_shorter_timeout(jobs):
    jobs.run(HERE / "shorter_timeout.py").warning("group-timeout-shorter", [], "3.0 h")


def test_a_rank_that_comes_after_the_stop_is_stopped_too(jobs):
    job = jobs.start(HERE / "rank_0_is_late.py", places((0, 3), (1, 3), (1, 3)))
    job.wait_for("[rank-duplicate]")
    (jobs.folder / "go").touch()
    job.wait().verdict("rank-duplicate", [1])


def test_a_rank_that_comes_as_the_monitor_leaves_is_stopped_too(jobs):
    job = jobs.run(HERE / "comes_as_the_monitor_leaves.py", places((0, 3), (1, 3), (1, 3)))
    job.verdict("rank-duplicate", [1])
    assert (jobs.folder / "came").exists()
