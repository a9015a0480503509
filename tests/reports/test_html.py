"""`ddpguard report --html`, and the page's place in the run folder."""

import dataclasses
import os
import random
import re
import shutil
import stat
import subprocess
import sys

import pytest
from support.records import Rank, world
from support.scenes import all_different, hostile, html_of, mismatched, stored_run

from ddpguard._cli.main import main
from ddpguard._monitor import report_writer
from ddpguard._outputs.log import Log
from ddpguard._record import events, folders, layout
from ddpguard._report import saving
from ddpguard._report.render import html


def sections(page):
    return re.findall(r'<section[^>]* id="(\w+)"', page)


def test_the_verdict_and_its_fix_come_first():
    page = html_of(mismatched())
    assert sections(page) == [
        "verdict",
        "lanes",
        "waits",
        "source",
        "stacks",
        "ranks",
        "gpus",
        "time",
    ]
    assert page.index("move it out of <code>if rank == 1</code>") < page.index('id="lanes"')


@pytest.mark.parametrize(
    ("ranks", "headline"),
    [
        ([], "No findings"),
        ([rank.call().exits() for rank in world(2)], "No findings"),
        ([Rank(0, 2).call(ago=200), Rank(1, 2).call(ago=200).waits(ago=100)], "rank 0 is late"),
        ([Rank(0, 2).sets_up().raises()], "rank 0 raised ValueError"),
    ],
    ids=["no rank", "healthy", "only a warning", "failed in set-up"],
)
def test_runs_of_every_kind(ranks, headline):
    page = html_of(ranks)
    assert f"<h1>{headline}" in page
    assert ("lanes" in sections(page)) == any(rank.calls for rank in ranks)


def test_users_text_stays_text():
    page = html_of(hostile())
    assert "&lt;script&gt;" in page and r"\x1b[2J\u202e\ud800" in page
    assert not re.search("<script|<img|[\x00-\x09\x0b-\x1f\u202e]", page)


def test_4096_ranks_that_all_differ_fit_also_with_long_names():
    page = html_of(all_different(4096, padding="&" * 200))
    assert len(page.encode()) < html.MOST_BYTES == 2_000_000
    assert "4,096 ranks on 4,096 hosts" in page


def test_a_stored_run_gives_a_private_page(tmp_path):
    target = tmp_path / "page.html"
    target.write_text("earlier")
    assert main(["report", str(stored_run(tmp_path)), "--html", str(target)]) == 0
    assert "they part here" in target.read_text(encoding="utf-8")
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_the_folders_of_two_hosts_make_one_page(tmp_path):
    first, second = stored_run(tmp_path), tmp_path / "second"
    shutil.copytree(first, second)
    for path in [*first.glob("*/rank-1.*"), *second.glob("*/rank-[02].*")]:
        path.unlink()
    target = tmp_path / "page.html"
    assert main(["report", str(first), "--html", str(target)]) == 0
    assert "there is no record here of rank 1" in target.read_text(encoding="utf-8")
    assert main(["report", str(first), str(second), "--html", str(target)]) == 0
    page = target.read_text(encoding="utf-8")
    assert "3 ranks" in page and "made another call" in page and "no record here" not in page


def test_no_source_is_read_through_a_recorded_path(tmp_path):
    run, secret = stored_run(tmp_path), tmp_path / "secret.py"
    secret.write_text("PASSWORD = 1\n")
    (crash,) = run.glob("*/rank-1.*.crash")
    crash.write_text(
        f'Fatal Python error: Aborted\n\nCurrent thread 0x1\n  File "{secret}", line 1 in f\n'
    )
    for path in [*run.glob("*/rank-[02].*"), *run.glob("*/events.jsonl")]:
        path.unlink()
    (ring,) = run.glob("*/rank-1.*.ring")
    calls = slice(layout.STATES_AT, None)
    data = bytearray(ring.read_bytes())
    data[calls] = bytes(len(data[calls]))  # with no call, the trace is all that places the rank
    ring.write_bytes(data)
    assert main(["report", str(run), "--html", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "secret.py:1" in page and "PASSWORD" not in page


@pytest.mark.parametrize(
    ("target", "message"),
    [("missing/page.html", "No such file"), ("run", "Is a directory"), ("", "name of a file")],
)
def test_a_file_that_cannot_be_written_gets_one_line(
    tmp_path, monkeypatch, capsys, target, message
):
    monkeypatch.chdir(stored_run(tmp_path).parent)
    assert main(["report", "run", "--html", target]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and os.listdir(tmp_path) == ["run"]


def leave_page(run):
    report_writer.ReportWriter(Log("text")).finish(str(run / "attempt-1"), is_named=False)


def test_a_left_page_is_named_opens_its_run_and_goes_when_the_folder_is_used_again(
    tmp_path, capsys
):
    run = stored_run(tmp_path)
    leave_page(run)
    assert capsys.readouterr().err == f"ddpguard: report: {run}/report.html\n"
    assert folders.find_runs(str(run / "report.html")) == [str(run)]
    assert folders.find_runs(str(tmp_path)) == [str(run)]
    folders.new_attempt(str(run), folders.read_attempt(str(run / "attempt-1")))  # a restart
    assert (run / "report.html").exists()
    folders.new_attempt(str(run), folders.describe_attempt())
    assert not (run / "report.html").exists()


def test_the_users_own_report_is_neither_replaced_nor_removed(tmp_path):
    run = stored_run(tmp_path)
    (run / "report.html").write_text("mine")
    leave_page(run)
    assert (run / "ddpguard-report.html").exists()
    folders.new_attempt(str(run), folders.describe_attempt())
    assert [path.read_text() for path in run.glob("*.html")] == ["mine"]


@pytest.mark.parametrize(("hosts", "ranks"), [(3, "3 ranks on"), (9, "1 rank on")])
def test_of_many_hosts_in_one_folder_each_reads_only_its_own(tmp_path, hosts, ranks):
    run = stored_run(tmp_path)
    first, joined = run / "attempt-1", events.Event(events.JOINED, job="job")
    events.append(str(first), joined)
    for number in range(1, hosts):
        described = dataclasses.replace(folders.read_attempt(str(first)), host=f"host-{number}")
        other = folders.new_attempt(str(run), described)
        events.append(other, joined)
        for path in first.glob(f"rank-{number}.*"):
            shutil.move(str(path), other)
    saving.leave_page(str(first))
    assert ranks in (run / "report.html").read_text(encoding="utf-8")


def test_a_page_that_fails_costs_one_line(tmp_path, capsys):
    leave_page(tmp_path / "deleted")
    (line,) = capsys.readouterr().err.splitlines()
    assert "could not be written" in line and "No such file" in line


def test_a_job_that_outlives_its_error_gets_its_page_meanwhile(tmp_path, monkeypatch):
    run, early = stored_run(tmp_path), report_writer.ReportWriter(Log("text"))
    early.note_error(str(run / "attempt-1"))
    assert early._writer is None
    monkeypatch.setattr(report_writer, "_JOB_GOES_ON_AFTER", 0)
    early.note_error(str(run / "attempt-1"))
    assert early._writer.wait(60) == 0 and (run / "report.html").exists()


def test_old_runs_are_pruned_with_their_pages(tmp_path):
    for second in range(10, 11 + folders.RUNS_KEPT):
        run = tmp_path / f"2020-01-01T00-00-{second}"
        (run / "attempt-1").mkdir(parents=True)
        (run / "report.html").touch()
        for path in run.iterdir():
            os.utime(path, (0, 0))
    folders.new_run_folder(str(tmp_path))
    assert len(list(tmp_path.glob("2*"))) == folders.RUNS_KEPT


@pytest.mark.parametrize(
    ("modules", "spared"),
    [
        (
            "ddpguard._cli.main, ddpguard._cli.run, ddpguard._monitor.loop",
            ["jinja2", "rich", "torch"],
        ),
        ("ddpguard._cli.report, ddpguard._cli.status, ddpguard._report.saving", ["torch"]),
    ],
)
def test_imports_that_are_not_paid_for(modules, spared):
    program = f"import sys, {modules}; print([name for name in {spared} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"[]\n"


def test_random_damage_never_gives_a_traceback(tmp_path, capsys):
    run, rng = stored_run(tmp_path), random.Random(0)
    files = sorted(path for path in (run / "attempt-1").iterdir() if path.stat().st_size)
    calls = range(layout.CALLS_AT, layout.CALLS_AT + 8 * layout.CALL.size)
    for _ in range(40):
        path = rng.choice(files)
        whole = path.read_bytes()
        damaged = bytearray(whole)
        is_ring = path.suffix == layout.RING_SUFFIX
        written = [*range(layout.HEADER_SIZE), *calls] if is_ring else range(len(whole))
        for at in rng.sample(written, rng.choice([1, 5, 50])):
            damaged[at] = rng.choice(b'0123456789-"\xff\x00')
        path.write_bytes(damaged)
        for command in (f"report --html={tmp_path}/page", "report --markdown", "status --stacks"):
            assert main([*command.split(), str(run)]) in (0, 2)
            assert capsys.readouterr().err.count("\n") <= 1
        path.write_bytes(whole)
