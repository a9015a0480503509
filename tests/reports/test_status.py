"""`ddpguard status` on finished runs and plain records; test_failed_jobs.py has a running job."""

import io
import sys
import time

import pytest
from rich.console import Console
from support.scenes import hostile, mismatched, page_of, stored_run

from ddpguard._cli.main import main
from ddpguard._model.finding import Finding
from ddpguard._record import events, layout
from ddpguard._report.build import live_status
from ddpguard._report.render import status


class Terminal(io.StringIO):
    def isatty(self):
        return True


def drawn(ranks, width):
    console = Console(file=io.StringIO(), width=width, color_system=None, force_terminal=False)
    console.print(status.render(page_of(ranks).overview, width))
    return console.file.getvalue()


def test_a_finished_run_is_shown_once_and_left_as_it_was(tmp_path, capsys, monkeypatch):
    def state():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    run = stored_run(tmp_path)
    before = state()
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert main(["status", str(run), "--watch", "--stacks"]) == 0
    text = capsys.readouterr().out
    assert text.count(": ended, 3 ranks") == 1 and "\x1b" not in text
    assert "barrier()" in text and "in <module>: dist.barrier()" in text
    assert "error[collective-mismatch]" in text and state() == before


@pytest.mark.parametrize(("no_color", "has_colour"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_it_is_refused(tmp_path, monkeypatch, no_color, has_colour):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", Terminal())
    assert main(["status", str(stored_run(tmp_path))]) == 0
    assert ("\x1b" in sys.stdout.getvalue()) == has_colour


def test_watching_in_a_terminal_ends_with_the_job_and_restores_the_cursor(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", Terminal())
    assert main(["status", str(stored_run(tmp_path)), "--watch"]) == 0
    assert "ended" in sys.stdout.getvalue() and sys.stdout.getvalue().endswith("\x1b[?25h")


def test_it_fits_a_narrow_terminal():
    text = drawn(mismatched(), 80)
    assert max(map(len, text.splitlines())) <= 80 and "train.py:31" in text


def test_users_text_is_neither_markup_nor_an_escape():
    text = drawn(hostile(), 5000)
    assert r"\x1b[2J\u202e\ud800[bold]" in text and "\x1b" not in text


def test_a_rank_on_another_host_runs_while_its_heartbeat_is_recent(tmp_path, monkeypatch):
    run = stored_run(tmp_path)
    (run / "attempt-1" / events.FILE).unlink()
    monkeypatch.setattr("socket.gethostname", lambda: "a login node")
    ring = next(run.glob("*/rank-1.*.ring")).read_bytes()
    beat_at = layout.HEARTBEAT.unpack_from(ring, layout.HEARTBEAT_AT)[1]
    for age, is_over in [(5, False), (500, True)]:
        monkeypatch.setattr(time, "time", lambda now=beat_at + age: now)
        assert live_status.take([str(run)], 8, False).is_over == is_over


def test_a_warning_goes_when_its_rank_has_recovered(tmp_path):
    attempt = stored_run(tmp_path) / "attempt-1"
    (attempt / events.FILE).unlink()
    for number in (1, 2):
        late = Finding("rank-stalled", "warning", "proven", "late", [number])
        events.append(str(attempt), events.Event(events.FINDING, finding=late))
    events.append(str(attempt), events.Event(events.RECOVERED, "rank 2 recovered, 3 s after"))
    (standing,) = live_status.take([str(attempt.parent)], 8, False).overview.findings
    assert standing.culprit_ranks == [1]


def test_a_missing_folder_gets_one_line(tmp_path, capsys):
    assert main(["status", str(tmp_path / "nowhere"), "--watch"]) == 2
    assert capsys.readouterr() == ("", f"ddpguard: {tmp_path}/nowhere does not exist\n")
