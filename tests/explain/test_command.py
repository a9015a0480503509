"""The command as people call it."""

import ast
import gzip
import io
import subprocess
import sys
from pathlib import Path

import pytest
from support.logs import steps, traceback, watchdog

from ddpguard._cli import explain as command
from ddpguard._cli.main import main
from ddpguard._model.codes import CODES, PAGES

ROOT = Path(__file__).parents[2]


def test_standard_input_is_read_without_torch():
    script = "import sys; sys.modules['torch'] = None; from ddpguard._cli.main import main; sys.exit(main(['explain']))"
    log = gzip.compress(watchdog(1).encode())
    done = subprocess.run(
        [sys.executable, "-c", script], input=log, capture_output=True, cwd=ROOT, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.startswith(b"error[rank-stalled]: rank 0 was late")
    assert b"stdin:1: " in done.stdout
    assert b"confidence: likely" in done.stdout


def test_json_follows_the_schema(explain):
    result = explain(watchdog(1))
    assert result["schema"] == 1
    assert result["ranks"] == [{"rank": 1, "collectives": 500, "guard": "off"}]
    assert set(result["findings"][0]) >= {
        "code",
        "severity",
        "confidence",
        "summary",
        "culprit_ranks",
        "locations",
        "evidence",
        "fix",
    }


def test_text_from_a_log_cannot_drive_the_terminal(tmp_path, capsys):
    path = tmp_path / "job\x1b.log"
    path.write_text(traceback("ValueError: {who} \x1bc \x9b2J \u202e \x07", 0), "utf-8")
    assert main(["explain", str(path)]) == 0
    output = capsys.readouterr().out
    assert "ValueError: {who} \\x1bc" in output
    assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(steps(500).encode())[:-40], "cut short"),
        (b"\x1f\x8b" + b"nonsense" * 9, "cannot read"),
        (bytes(range(256)) * 9, "binary"),
        (b"PK\x03\x04 and so on", "archive"),
    ],
    ids=["truncated", "damaged", "binary", "zip"],
)
def test_an_unreadable_file_gets_one_line(tmp_path, capsys, content, message):
    (tmp_path / "job.log").write_bytes(content)
    assert main(["explain", str(tmp_path / "job.log")]) == 2
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n")) == ("", 1)
    assert message in errors


@pytest.mark.parametrize(
    ("subjects", "message"),
    [
        (["gone.log"], "gone.log: no such file"),
        (["."], "is a folder"),
        (["rank-staled"], "did you mean `rank-stalled`?"),
        (["deadlock", "gone.log"], "either logs or one code"),
    ],
)
def test_a_wrong_subject_gets_one_line(capsys, subjects, message):
    assert main(["explain", *subjects]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_read_shows_progress_only_in_a_terminal(explain, monkeypatch, is_terminal):
    errors = io.StringIO()
    errors.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", errors)
    monkeypatch.setattr(command, "_QUIET_SECONDS", -1)
    assert explain(steps(50_000) + watchdog(1))["findings"]
    assert ("job.log" in errors.getvalue()) == is_terminal


@pytest.mark.parametrize("code", sorted(CODES))
def test_a_codes_page_has_its_meaning_and_both_snippets(capsys, code):
    assert main(["explain", code]) == 0
    page, output = PAGES[code], " ".join(capsys.readouterr().out.split())
    assert page.wrong != page.right
    for part in (page.meaning, page.fix, page.wrong, page.right):
        assert " ".join(part.split()) in output
    if page.language == "python":
        assert ast.parse(page.wrong).body
        assert ast.parse(page.right).body


def test_a_code_may_be_pasted_as_it_was_printed(capsys):
    assert main(["explain", "error[deadlock]"]) == 0
    assert capsys.readouterr().out.startswith("deadlock\n")
