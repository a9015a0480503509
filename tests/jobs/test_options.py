"""The options and variables that change what the guard says, does and writes."""

import json

from support.jobs import PROGRAMS

HERE = PROGRAMS / "api"


def test_on_error_report_stops_nothing(jobs):
    job = jobs.run(HERE / "different_ops_to_the_end.py", flags=["--on-error=report"])
    job.verdict("collective-mismatch")
    assert job.output.count("finished") == 2


def test_an_ignored_code_is_neither_said_nor_acted_on(jobs):
    flags = ["--ignore", "collective-mismatch"]
    jobs.run(PROGRAMS / "basic/different_ops.py", flags=flags).assert_healthy()


def test_strict_makes_a_warning_an_error(jobs):
    job = jobs.run(HERE / "shorter_timeout_then_sleeps.py", flags=["--strict"])
    job.verdict("group-timeout-shorter")


def test_disable_leaves_no_trace(jobs):
    job = jobs.run(PROGRAMS / "basic/different_ops.py", mode="api", env={"DDPGUARD_DISABLE": 1})
    assert job.status == 0
    assert not (jobs.folder / "ddpguard-runs").exists()


def test_json_lines(jobs):
    job = jobs.run(PROGRAMS / "basic/mismatch.py", mode="api", env={"DDPGUARD_LOG_FORMAT": "json"})
    printed = [json.loads(line) for line in job.output.splitlines() if line.startswith('{"')]
    (event,) = [each for each in printed if each["event"] != "dumped"]
    assert (event["event"], event["level"], event["code"]) == (
        "finding",
        "error",
        "collective-mismatch",
    )


def test_an_unwritable_folder_does_not_stop_training_or_the_guard(jobs):
    (jobs.folder / "file").touch()
    job = jobs.run(HERE / "trains_then_mismatches.py", flags=["--dir=file/run"])
    assert job.output.count("cannot write to") == 1
    assert job.output.count("trained\n") == 2
    assert "error[collective-mismatch]" in job.output


def test_a_folder_used_again_reports_only_the_latest_run(jobs):
    flags = ["--dir=ddpguard-runs"]
    jobs.run(PROGRAMS / "basic/mismatch.py", flags=flags).verdict("collective-mismatch")
    jobs.run(PROGRAMS / "basic/barrier.py", flags=flags).assert_healthy()
