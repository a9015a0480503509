"""Faults of launch and rendezvous, in real processes."""

import socket

import pytest
from support.ports import free_port
from support.versions import needs_torch

INIT = """
start()  # here
dist.barrier()
"""


def places(*pairs):
    return [{"RANK": rank, "WORLD_SIZE": size} for rank, size in pairs]


@pytest.mark.parametrize("mode", ["run", "api"])
def test_no_launcher(jobs, mode):
    jobs.run(INIT, [{}], mode).verdict("launch-env-invalid", None, "RANK", "torchrun")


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
    jobs.run(INIT, ranks).verdict(code, culprits)


def test_a_taken_port_names_its_owner(jobs):
    with socket.create_server(("", 0)) as server:
        job = jobs.run(INIT, 1, env={"MASTER_PORT": server.getsockname()[1]})
    job.verdict("port-in-use", [0], "python")


def test_a_backend_that_is_not_built_in(jobs):
    source = "start('nccl')  # here"
    jobs.run(source, 1, env={"CUDA_VISIBLE_DEVICES": ""}).verdict(
        "backend-unavailable", [0], "gloo"
    )


def test_a_late_rank_is_a_warning_that_shows_its_line(jobs):
    job = jobs.start(
        """
        if os.environ["RANK"] == "1":
            wait_for_file("go")  # here
        start()
        dist.barrier()
        """,
        launcher="run",
        flags=["--warn-after=4"],
    ).wait_for("warning[rank-missing]")
    (jobs.folder / "go").touch()
    job.wait().warning("rank-missing", [1])


def test_a_rank_that_never_starts(jobs):
    jobs.run(INIT, places((0, 3), (1, 3)), flags=["--timeout=3"]).verdict("rank-missing", [2])


def test_nobody_serves_the_store(jobs):
    jobs.run(INIT, places((1, 2)), flags=["--timeout=3"]).verdict("store-unreachable", [0])


def test_a_rank_that_raises_before_set_up(jobs):
    jobs.run(
        """
        if os.environ["RANK"] == "1":
            open("no-such-config")  # here
        start()
        """,
        launcher="run",
    ).verdict("rank-raised", [1], "no-such-config")


def test_a_port_of_its_own_under_torchrun(jobs):
    jobs.run(
        """
        url = f"tcp://127.0.0.1:{os.environ['SPARE_PORT']}"
        start(init_method=url, rank=int(os.environ["RANK"]), world_size=2)  # here
        """,
        launcher="run",
        env={"SPARE_PORT": free_port()},
    ).verdict("store-unreachable", None, "env://")


LOCAL_RANK = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, default=-1)
if parser.parse_args().local_rank != -1:  # here
    start()
dist.barrier()
"""


def test_torchrun_passes_no_local_rank_option(jobs):
    jobs.run(LOCAL_RANK, launcher="run").verdict("local-rank-ignored", None, "LOCAL_RANK")


@needs_torch(2, 0)
def test_the_old_launcher_spells_it_with_a_dash(jobs):
    jobs.run(LOCAL_RANK, launcher="launch").verdict("local-rank-ignored", None, "--local-rank")


def test_a_new_group_with_a_shorter_timeout(jobs):
    jobs.run(
        """
        start(timeout=timedelta(hours=3))
        dist.new_group(timeout=timedelta(hours=3))
        dist.new_group()  # here
        dist.barrier()
        """
    ).warning("group-timeout-shorter", [], "3.0 h")


def test_a_rank_that_comes_after_the_stop_is_stopped_too(jobs):
    job = jobs.start(
        "os.environ['RANK'] != '0' or wait_for_file('go')\nstart()", places((0, 3), (1, 3), (1, 3))
    )
    job.wait_for("[rank-duplicate]")
    (jobs.folder / "go").touch()
    job.wait().verdict("rank-duplicate", [1])


def test_a_rank_that_comes_as_the_monitor_leaves_is_stopped_too(jobs):
    script = """
        from ddpguard._linux import own_processes
        from ddpguard._record.monitor_launch import MonitorLauncher

        if os.environ["RANK"] == "0":
            def ensure_running(self, original=MonitorLauncher.ensure_running):
                original(self)
                open("came", "w").close()

            MonitorLauncher.ensure_running = ensure_running
            MonitorLauncher.revive = lambda *_, **__: None  # as when set-up keeps the GIL
            wait_for_file("leaving")
        else:
            linger = f'''
        def close(_):
            open({os.path.abspath("leaving")!r}, "w").close()
            for _ in range(6000):
                os.path.exists({os.path.abspath("came")!r}) or time.sleep(0.02)
        import time, ddpguard._monitor.cluster.coordinator as cluster
        cluster.Coordinator.close = close
        '''
            own_processes._PROGRAM = own_processes._PROGRAM.replace("runpy.run_module(", linger + "runpy.run_module(")
        start()
    """
    jobs.run(script, places((0, 3), (1, 3), (1, 3))).verdict("rank-duplicate", [1])
    assert (jobs.folder / "came").exists()
