"""Terminals that are not UTF-8, and files that are too large."""

import io
import os
import shutil
import sys
from pathlib import Path

import pytest

from ddpguard._cli.main import main
from ddpguard._record import events, layout

pytestmark = pytest.mark.filterwarnings("ignore:Python 3.14 will:DeprecationWarning")


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    shutil.unpack_archive(str(Path(__file__).parents[1] / "formats/1.tar.gz"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run/attempt-1"


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
@pytest.mark.parametrize(
    "command",
    ["report run", "report run --markdown", "status run --watch", "explain log", "patch t.py"],
)
def test_what_a_terminal_cannot_show_is_escaped(
    attempt, monkeypatch, command, encoding, is_terminal
):
    if command.startswith("patch"):
        pytest.importorskip("libcst")
    path = attempt / events.FILE
    path.write_bytes(
        path.read_bytes()
        .replace(b"dist.barrier()", b"dist.barrier()  # \\u2717")
        .replace(b'"summary":"', b'"summary":"\\u2717')
    )
    Path("log").write_text("[rank1]: OSError: \u2717\n", "utf-8")
    Path("t.py").write_text("x = '\u2717'\n", "utf-8")
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", stream)
    assert main(command.split()) == 0
    is_raw_diff = command.startswith("patch") and not is_terminal
    assert ("\u2717".encode() if is_raw_diff else b"\\u2717") in stream.buffer.getvalue()


@pytest.mark.parametrize("command", ["report", "status"])
@pytest.mark.parametrize("name", ["events.jsonl", "attempt.json", "*.notes", "*.ring"])
def test_an_oversized_file_is_refused_in_one_line(attempt, name, command, capsys):
    path = next(attempt.glob(name))
    os.truncate(path, layout.MOST_FILE_BYTES + 1)
    assert main([command, "run"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert path.name in line and "64 MiB" in line


def test_a_live_reader_goes_on_past_an_oversized_stretch(attempt):
    reader, note = events.EventReader(str(attempt)), events.Event(events.NOTE, "still here")
    assert reader.new_events()
    with open(attempt / events.FILE, "r+b") as file:
        file.seek(1 << 36)
        file.write(b"\n")
    events.append(str(attempt), note)
    assert reader.new_events() == [note]
