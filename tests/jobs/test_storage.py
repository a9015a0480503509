"""The run folder on a disk that stalls, is tampered with, or is read from another host."""

import os
import shutil
import subprocess
import sys

import pytest
from support.jobs import DDPGUARD, PROGRAMS, wait_until

from ddpguard._record import folders

HERE = PROGRAMS / "side_effects"


def run_quietly(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, timeout=60).returncode == 0


@pytest.fixture
def disk(jobs):
    """A file system that can be frozen. Writes to it then block, as on a stalled file server."""
    image, folder = jobs.folder / "image", jobs.folder / "disk"
    folder.mkdir()
    with open(image, "wb") as file:
        file.truncate(64 << 20)
    is_possible = all(map(shutil.which, ["mkfs.ext4", "fsfreeze"])) and run_quietly(
        "mkfs.ext4", image
    )
    if not is_possible or not run_quietly("mount", "-o", "loop", image, folder):
        pytest.skip("needs the right to mount an image")
    yield folder
    run_quietly("fsfreeze", "--unfreeze", folder)
    run_quietly("umount", "--lazy", folder)


def during_an_outage(jobs, disk, variant, is_from_the_start=False):
    if is_from_the_start:
        assert run_quietly("fsfreeze", "--freeze", disk)
    job = jobs.start(HERE / "outage.py", flags=["--dir=disk/run"], env={"TEST_VARIANT": variant})
    job.wait_for("running", 2)
    if not is_from_the_start:
        wait_until(lambda: len(list(disk.glob("run/*/*.ring"))) == 2, "the first copy")
        assert run_quietly("fsfreeze", "--freeze", disk)
    (jobs.folder / "outage").touch()
    return job.wait_for("trained", 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_from_the_start", [False, True])
def test_a_stalled_file_system_never_blocks_training(jobs, disk, is_from_the_start):
    job = during_an_outage(jobs, disk, "healthy", is_from_the_start)
    wait_until(lambda: job.process.poll() is not None, "the job")
    assert (job.status, job.output.count("finished")) == (0, 2)


@pytest.mark.slow
def test_a_verdict_comes_while_the_file_system_stalls(jobs, disk):
    job = during_an_outage(jobs, disk, "then_mismatch").wait_for("[collective-mismatch]")
    assert run_quietly("fsfreeze", "--unfreeze", disk)
    assert job.wait().status != 0


def test_a_record_that_is_cut_short_in_the_run_folder_cannot_crash_a_rank(jobs):
    job = jobs.start(HERE / "outage.py", env={"TEST_VARIANT": "healthy"}).wait_for("running", 2)
    wait_until(lambda: len(list(jobs.folder.rglob("*.ring"))) == 2, "the first copy")
    for ring in jobs.folder.rglob("*.ring"):
        os.truncate(ring, 0)
    (jobs.folder / "outage").touch()
    job.wait().assert_healthy()


@pytest.mark.slow
def test_status_and_report_from_another_host(jobs):
    """That host has the run folder, but not the job's /tmp, name or pids."""
    elsewhere = ["unshare", "--uts", "--mount", "sh", "-c"]
    elsewhere += [
        f'hostname other && mount -t tmpfs none {folders.local_folder()} && exec "$@"',
        "sh",
    ]
    if not run_quietly(*elsewhere, "true"):
        pytest.skip("needs the right to make namespaces")
    job = jobs.start(HERE / "outage.py", env={"TEST_VARIANT": "healthy"}).wait_for("running", 2)
    wait_until(lambda: len(list(jobs.folder.rglob("*.ring"))) == 2, "the first copy")
    status, report = (
        jobs.command([*elsewhere, *DDPGUARD, command]).wait().output
        for command in ("status", "report")
    )
    assert "running" in status and "2 ranks" in status
    assert report.startswith("no findings") and "running" in report
    (jobs.folder / "outage").touch()
    job.wait().assert_healthy()


def test_the_evidence_survives_when_the_monitor_is_killed_with_the_ranks(jobs):
    script = jobs.write(HERE / "calls_when_told.py")
    job = jobs.command([*DDPGUARD, "run", "--", sys.executable, script], stdin=subprocess.PIPE)
    wait_until(lambda: list(jobs.folder.rglob("*.ring")), "the first copy")
    job.process.stdin.write(b"\n")
    job.process.stdin.close()
    job.wait_for("done").kill()
    assert [rank.collectives for rank in job.report().ranks] == [7]
