"""What the script's signal handler raises while a new call site is recorded reaches the script."""

import os

import pytest

from ddpguard._model.facts import NotesEntry
from ddpguard._record import sources


def alarm(*_):
    raise TimeoutError


def test_while_a_note_is_written(recorder, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(TimeoutError):
        patched.setattr(os, "fstat", alarm)
        recorder.writer.note(NotesEntry())


def test_while_a_source_file_is_read(monkeypatch, tmp_path):
    monkeypatch.setattr(sources.Task, "wait", alarm)
    with pytest.raises(TimeoutError):
        sources.lines_of(str(tmp_path / "train.py"))
