"""The library alone, and the guard's manners towards the script."""

import sys

from support.jobs import PROGRAMS

HERE = PROGRAMS / "api"


def test_install_after_set_up_covers_an_existing_model(jobs):
    jobs.run(HERE / "installs_late.py", mode="bare").verdict("collective-mismatch", [0])


def test_install_before_torch_is_imported_with_settings(jobs):
    script = jobs.write(HERE / "installs_early.py")
    job = jobs.command([sys.executable, script], {"DDPGUARD_DIR": "not-chosen"}).wait()
    assert job.status == 0
    assert len(list(jobs.folder.glob("chosen/attempt-1/*.ring"))) == 1


def test_a_callback_runs_on_each_blocked_rank_before_the_stop(jobs):
    job = jobs.run(HERE / "callbacks.py", mode="api")
    job.verdict("collective-mismatch")
    assert "saved 0 after collective-mismatch" in job.output
    assert "saved 1 after collective-mismatch" in job.output


def test_a_failed_call_raises_an_error_that_carries_the_finding(jobs):
    job = jobs.run(HERE / "catches_the_finding.py", mode="api")
    assert "caught rank-died [1] True" in job.output


def test_the_scripts_handlers_and_logging_are_left_alone(jobs):
    job = jobs.run(HERE / "own_handlers.py", 1)
    job.verdict("rank-raised", [0], "KeyError: 'last'")
    assert "own handler" in job.output and "own hook" in job.output
    assert "turned itself off" not in job.output


def test_a_fault_in_the_recording_of_calls_is_listed_and_training_goes_on(jobs):
    bare, job = (
        jobs.run(HERE / "breaks_the_recorder.py", mode="bare"),
        jobs.run(HERE / "breaks_the_recorder.py"),
    )
    assert (job.status, job.results, job.report().findings) == (0, bare.results, [])
    assert job.output.count("the recording of calls is off") == 1
    assert any(
        line.startswith("on rank 1, the recording of calls") for line in job.report().unchecked
    )


def test_a_callback_may_end_the_process(jobs):
    job = jobs.run(PROGRAMS / "api/exits_in_a_callback.py", mode="api")
    assert job.output.count("leaving after deadlock") == 2
    assert job.output.count("error[") == 1 and job.status


def test_values_that_are_asserted_between_two_attempts_are_compared(jobs):
    program = PROGRAMS / "api/asserts_between_attempts.py"
    assert "error[values-differ]" in jobs.run(program, env={"TEST_VARIANT": "differs"}).output
    jobs.run(program, env={"TEST_VARIANT": "equal"}).assert_healthy()
