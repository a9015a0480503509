"""Late and frozen ranks. The tests wait for events, never for a time."""

import os
import signal

LIMITS = ["--warn-after=1", "--timeout=4"]


def test_a_late_rank_gets_one_warning_and_a_line_when_it_recovers(jobs):
    job = jobs.start(
        """
        rank = start()
        if rank == 1:
            wait_for_file("go")  # here
        dist.barrier()
        wait_for_file("end")
        """,
        flags=["--warn-after=3"],
    )
    job.wait_for("warning[rank-stalled]")
    (jobs.folder / "go").touch()
    job.wait_for("rank 1 recovered")
    (jobs.folder / "end").touch()
    job.wait().warning("rank-stalled", [1])


def test_a_stuck_worker_is_shown_and_the_timeout_stops_the_job(jobs):
    finding = jobs.run(
        """
        class Samples(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                if rank == 1 and index == 4:
                    time.sleep(999)  # here
                return index

        rank = start()
        for batch in torch.utils.data.DataLoader(Samples(), num_workers=1):
            dist.all_reduce(batch)
        """,
        flags=LIMITS,
    ).verdict("rank-stalled", [1], "DataLoader")
    assert any("worker" in stack.title for stack in finding.stacks)


def test_a_rank_that_holds_the_gil_is_shown(jobs):
    jobs.run(
        """
        import ctypes
        rank = start()
        dist.barrier()
        if rank == 1:
            ctypes.PyDLL(None).sleep(999)  # here
        dist.barrier()
        """,
        mode="api",
        env={"DDPGUARD_TIMEOUT": 4},
    ).verdict("rank-stalled", [1], "GIL")


def test_a_stopped_rank_is_frozen(jobs):
    jobs.run(
        """
        rank = start()
        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.barrier()
        """,
        flags=["--timeout=4"],
    ).verdict("rank-frozen", [0])


def test_the_groups_own_timeout_is_blamed_on_the_absent_rank(jobs):
    job = jobs.run(
        """
        rank = start()
        group = dist.new_group(timeout=timedelta(seconds=5))
        if rank == 1:
            time.sleep(999)  # here
        dist.all_reduce(torch.ones(1), group=group)
        """
    )
    job.verdict("rank-stalled", [1], "torch's timeout")


def test_a_section_has_its_own_limit(jobs):
    jobs.run(
        """
        import ddpguard
        rank = start()
        if rank == 0:
            with ddpguard.section("validation", timeout=2):
                time.sleep(999)  # here
        dist.barrier()
        """
    ).verdict("rank-stalled", [0], "'validation'")


def test_time_spent_suspended_does_not_count(jobs):
    job = jobs.start(
        """
        rank = start()
        dist.barrier()
        if rank == 1:
            wait_for_file("go")
        else:
            say("waiting")
        dist.barrier()
        """,
        flags=["--timeout=4"],
        start_new_session=True,
    ).wait_for("waiting")
    os.killpg(job.process.pid, signal.SIGSTOP)
    (jobs.folder / "go").touch()
    jobs.command(["sleep", "5"]).wait()
    os.killpg(job.process.pid, signal.SIGCONT)
    job.wait().assert_healthy()
