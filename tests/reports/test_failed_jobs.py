"""Real jobs: watching one, and the page that a failure leaves."""

import re
import stat

from support.jobs import DDPGUARD, PROGRAMS

HERE = PROGRAMS / "reports"


def the_page(job):
    """The one that the job's output names."""
    (name,) = re.findall(r"report: (.*)", job.output)
    page = job.folder / name
    assert page.name == "report.html" and stat.S_IMODE(page.stat().st_mode) == 0o600
    return page.read_text(encoding="utf-8")


def test_a_job_is_watched_until_it_fails_and_leaves_its_page(jobs):
    job = jobs.start(HERE / "busy_then_mismatch.py").wait_for("busy")
    watcher = jobs.command([*DDPGUARD, "status", "--watch", "--stacks"])
    watcher.wait_for("broadcast(float32[1], root 1)").wait_for('wait_for_file("go")')
    assert re.search(r"^1 .* validation ", watcher.output, re.MULTILINE)
    assert ": running, 2 ranks" in watcher.output and job.process.poll() is None
    (jobs.folder / "go").touch()
    job.wait().verdict("collective-mismatch")
    assert "they part here" in the_page(job)
    assert watcher.wait().status == 0 and ": ended, 2 ranks" in watcher.output


def test_with_the_library_alone_the_monitor_leaves_the_page(jobs):
    job = jobs.run(HERE / "rank_1_raises.py", mode="api")
    job.verdict("rank-raised", [1])
    assert "<h1>rank 1 raised ZeroDivisionError" in the_page(job)


def test_a_job_that_is_ended_with_no_verdict_leaves_one_too(jobs):
    job = jobs.start(HERE / "never_ends.py").wait_for("up", 2)
    job.process.terminate()
    assert "<h1>No findings" in the_page(job.wait())
