"""`ddpguard run` as a wrapper of any command."""

import fcntl
import os
import pty
import signal
import subprocess
import sys
import termios

import pytest
from support.jobs import DDPGUARD, PROGRAMS

HERE = PROGRAMS / "run_command"


def python(jobs, *arguments, env=None, **popen):
    return jobs.command([*DDPGUARD, "run", "--", sys.executable, *arguments], env, **popen)


@pytest.mark.parametrize(
    ("source", "status"), [("", 0), ("exit(9)", 9), ("import os; os.kill(os.getpid(), 9)", 137)]
)
def test_the_exit_status_passes_through(jobs, source, status):
    job = python(jobs, "-c", source).wait()
    assert (job.status, job.output) == (status, "")
    assert (job.report().findings, job.report().ranks) == ([], [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signals_are_forwarded(jobs, number):
    job = python(jobs, HERE / "counts_signals.py").wait_for("ready")
    job.process.send_signal(number)
    assert job.wait().status == 7
    assert (jobs.folder / "signals").read_text() == f"[{int(number)}]"


def test_the_command_keeps_the_terminal_and_gets_ctrl_c_once(jobs):
    ours, theirs = pty.openpty()
    job = python(
        jobs,
        HERE / "counts_signals.py",
        "--on-a-terminal",
        stdin=theirs,
        stderr=theirs,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ).wait_for("ready")
    os.write(ours, b"\x03")
    assert job.wait().status == 7
    assert (jobs.folder / "signals").read_text() == "[2]"
    os.close(ours), os.close(theirs)


def test_stdin_and_the_users_sitecustomize_are_kept(jobs):
    (jobs.folder / "site").mkdir()
    (jobs.folder / "site" / "sitecustomize.py").write_text("MARK = 'mine'")
    path = os.pathsep.join(filter(None, [str(jobs.folder / "site"), os.getenv("PYTHONPATH")]))
    source = "import sitecustomize; print(sitecustomize.MARK, input())"
    job = python(jobs, "-c", source, env={"PYTHONPATH": path}, stdin=subprocess.PIPE)
    job.process.communicate(b"typed\n")
    assert job.wait().output == "mine typed\n"


def test_a_missing_command_gets_one_clear_line(jobs):
    job = jobs.command([*DDPGUARD, "run", "--", "no-such-command"]).wait()
    assert (job.status, job.output.count("\n")) == (127, 1)
    assert "no-such-command was not found" in job.output


def test_a_failed_command_leaves_no_process(jobs):
    job = jobs.command([*DDPGUARD, "run", "--", "sh", "-c", "setsid sleep 999 & exit 4"]).wait()
    assert (job.status, job.processes()) == (4, [])


def test_the_verdict_comes_last_under_a_shell_script_that_hides_the_failure(jobs):
    jobs.write(PROGRAMS / "basic/mismatch.py")
    torchrun = f"{sys.executable} -m torch.distributed.run --nproc_per_node=2"
    line = f"{torchrun} --master_port=$MASTER_PORT train.py; echo over"
    job = jobs.command([*DDPGUARD, "run", "--", "sh", "-c", line]).wait()
    job.verdict("collective-mismatch")
    assert job.output.splitlines()[-1].startswith("  report: ddpguard-runs/")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_user_who_ends_the_job_is_told_where_the_ranks_were(jobs, number):
    job = jobs.start(HERE / "runs_for_ever.py", launcher="run").wait_for("running", 2)
    job.process.send_signal(number)
    assert job.wait().status != 0
    assert job.report().findings == []
    assert "no rank is to blame" in job.output and "train.py:" in job.output


def test_the_guard_outlives_its_supervisor(jobs):
    job = jobs.start(HERE / "mismatches_when_told.py").wait_for("running", 2)
    job.process.kill()
    job.process.wait()
    (jobs.folder / "go").touch()
    job.wait().verdict("collective-mismatch")


def test_a_process_that_saves_after_its_shell_has_died_gets_its_time(jobs):
    saver = HERE / "saves_slowly.py"
    job = jobs.command(
        [*DDPGUARD, "run", "--", "sh", "-c", '"$0" "$1"; true', sys.executable, saver]
    )
    job.wait_for("ready").process.terminate()
    assert "saved" in job.wait().output
