"""The library alone, and the guard's manners towards the script."""

import json
import sys

MISMATCH = "dist.barrier() if rank else dist.broadcast(torch.ones(1), 1)"
SILENT = "dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)"


def test_install_after_set_up_covers_an_existing_model(jobs):
    jobs.run(
        """
        import ddpguard
        from torch.distributed import barrier
        rank = start()
        model, optimizer = build()
        step(model, optimizer)
        ddpguard.install()
        for i in range(5):
            step(model, optimizer)
            if rank == 0 and i == 2:
                barrier()  # here
        """,
        mode="bare",
    ).verdict("collective-mismatch", [0])


def test_install_before_torch_is_imported_with_settings(jobs):
    script = jobs.folder / "early.py"
    script.write_text(
        "import sys, ddpguard\n"
        "ddpguard.install(dir='chosen')\n"
        "assert 'torch' not in sys.modules\n"
        "from torch.distributed import init_process_group, barrier\n"
        "init_process_group('gloo', rank=0, world_size=1)\n"
        "barrier()\n"
    )
    job = jobs.command([sys.executable, script], {"DDPGUARD_DIR": "not-chosen"}).wait()
    assert job.status == 0
    assert len(list(jobs.folder.glob("chosen/attempt-1/*.ring"))) == 1


def test_a_callback_runs_on_each_blocked_rank_before_the_stop(jobs):
    job = jobs.run(
        f"""
        import ddpguard
        rank = start()
        ddpguard.on_finding(lambda finding: 1 / 0)

        @ddpguard.on_finding
        def save(finding):
            time.sleep(1.5)
            say(f"saved {{rank}} after {{finding.code}}")

        {MISMATCH}
        """,
        mode="api",
    )
    job.verdict("collective-mismatch")
    assert "saved 0 after collective-mismatch" in job.output
    assert "saved 1 after collective-mismatch" in job.output


def test_a_failed_call_raises_an_error_that_carries_the_finding(jobs):
    job = jobs.run(
        """
        import ddpguard
        rank = start()
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            dist.barrier()
        except ddpguard.FindingError as error:
            say(f"caught {error.finding.code} {error.finding.culprit_ranks} {isinstance(error, RuntimeError)}")
        """,
        mode="api",
    )
    assert "caught rank-died [1] True" in job.output


def test_on_error_report_stops_nothing(jobs):
    source = (
        f"rank = start(); {SILENT}; dist.barrier(); dist.destroy_process_group(); say('finished')"
    )
    job = jobs.run(source, flags=["--on-error=report"])
    job.verdict("collective-mismatch")
    assert job.output.count("finished") == 2


def test_an_ignored_code_is_neither_said_nor_acted_on(jobs):
    flags = ["--ignore", "collective-mismatch"]
    jobs.run(f"rank = start(); {SILENT}; dist.barrier()", flags=flags).assert_healthy()


def test_strict_makes_a_warning_an_error(jobs):
    source = "start(timeout=timedelta(hours=3)); dist.new_group(); time.sleep(999)"
    jobs.run(source, flags=["--strict"]).verdict("group-timeout-shorter")


def test_disable_leaves_no_trace(jobs):
    job = jobs.run(
        f"rank = start(); {SILENT}; dist.barrier()", mode="api", env={"DDPGUARD_DISABLE": 1}
    )
    assert job.status == 0
    assert not (jobs.folder / "ddpguard-runs").exists()


def test_json_lines(jobs):
    job = jobs.run(f"rank = start(); {MISMATCH}", mode="api", env={"DDPGUARD_LOG_FORMAT": "json"})
    (event,) = [json.loads(line) for line in job.output.splitlines() if line.startswith('{"')]
    assert (event["event"], event["level"], event["code"]) == (
        "finding",
        "error",
        "collective-mismatch",
    )


def test_the_scripts_handlers_and_logging_are_left_alone(jobs):
    job = jobs.run(
        """
        import logging, structlog
        signal.signal(signal.SIGTERM, lambda *_: say("own handler"))
        sys.excepthook = lambda *_: say("own hook")
        start()
        os.kill(os.getpid(), signal.SIGTERM)
        dist.barrier()
        assert not structlog.is_configured() and not logging.getLogger().handlers

        def alarm(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, alarm)
        for _ in range(100):  # some of these land inside the guard's hooks
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while True:
                    dist.barrier()
            except TimeoutError:
                pass
        raise KeyError("last")
        """,
        1,
    )
    job.verdict("rank-raised", [0], "KeyError: 'last'")
    assert "own handler" in job.output and "own hook" in job.output
    assert "turned itself off" not in job.output


def test_a_fault_in_the_recording_of_calls_is_listed_and_training_goes_on(jobs):
    source = """
        rank = start()
        model, optimizer = build()
        for i in range(8):
            if rank == 1 and i == 3 and "ddpguard" in sys.modules:
                sys.modules["ddpguard._capture.core.recorder"].CALL = None
            dist.all_reduce(step(model, optimizer))
        result(*model.parameters())
        """
    bare, job = jobs.run(source, mode="bare"), jobs.run(source)
    assert (job.status, job.results, job.report().findings) == (0, bare.results, [])
    assert job.output.count("the recording of calls is off") == 1
    assert any(
        line.startswith("on rank 1, the recording of calls") for line in job.report().unchecked
    )


def test_an_unwritable_folder_does_not_stop_training_or_the_guard(jobs):
    (jobs.folder / "file").touch()
    job = jobs.run(
        f"rank = start(); dist.barrier(); say('trained'); {MISMATCH}", flags=["--dir=file/run"]
    )
    assert job.output.count("cannot write to") == 1
    assert job.output.count("trained\n") == 2
    assert "error[collective-mismatch]" in job.output


def test_a_folder_used_again_reports_only_the_latest_run(jobs):
    flags = ["--dir=ddpguard-runs"]
    jobs.run(f"rank = start(); {MISMATCH}", flags=flags).verdict("collective-mismatch")
    jobs.run("start(); dist.barrier()", flags=flags).assert_healthy()
