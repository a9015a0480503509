"""The copy of a live folder in the run folder."""

import dataclasses
import os
import random
import shutil
import time

import pytest

from ddpguard._model.finding import Finding
from ddpguard._record import copier, events, folders, live, sources


@pytest.fixture(autouse=True)
def own_tmp(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "local_root", lambda: str(tmp_path / "local"))


def attempt_with_a_ring(tmp_path, previous=""):
    described = folders.describe_attempt("run")
    path = live.create(
        dataclasses.replace(
            described, dir=str(tmp_path / "run"), previous=os.path.basename(previous)
        )
    )
    with open(os.path.join(path, "rank-0.1.ring"), "wb") as file:
        file.write(b"ring")
    return path


def test_the_copy_equals_the_original_after_any_changes(tmp_path):
    rng, source, target = random.Random(0), tmp_path / "source", tmp_path / "target"
    source.mkdir(), target.mkdir()
    copy, content = copier.Copy(str(source), str(target)), bytearray(50_000)
    for _ in range(200):
        at = rng.randrange(len(content))
        content[at : at + rng.choice([0, 1, 5000])] = bytes([rng.choice([0, 7])]) * rng.choice(
            [1, 5000]
        )
        (source / "rank-0.1.ring").write_bytes(content)
        if rng.random() < 0.1 and (target / "rank-0.1.ring").exists():
            os.truncate(target / "rank-0.1.ring", 0)
        copy.update()
        assert (target / "rank-0.1.ring").read_bytes() == content


def test_attempts_are_numbered_in_order_whichever_monitor_comes_first(tmp_path):
    first = attempt_with_a_ring(tmp_path)
    second = attempt_with_a_ring(tmp_path, first)
    assert copier.Copier(second).flush(60)
    assert [os.path.basename(live.copy_of(path)) for path in (first, second)] == [
        "attempt-1",
        "attempt-2",
    ]


def test_old_attempts_go_but_their_findings_stay(tmp_path):
    path = ""
    for number in range(1, 11):
        path = attempt_with_a_ring(tmp_path, path)
        if number in (2, 3):
            events.append(
                path,
                events.Event(
                    events.FINDING, finding=Finding("deadlock", "error", "proven", "", [])
                ),
            )
        assert copier.Copier(path).flush(60)
    kept = {
        int(p.name.split("-")[1]): live.has_records(str(p)) for p in (tmp_path / "run").iterdir()
    }
    assert kept == {2: True, 3: False, 8: True, 9: True, 10: True}


def test_a_run_folder_that_has_vanished_is_replaced_only_at_the_end(tmp_path):
    path = attempt_with_a_ring(tmp_path)
    copying = copier.Copier(path)
    assert copying.flush(60)
    shutil.rmtree(tmp_path / "run")
    assert not copying.flush(60) and not (tmp_path / "run").exists()
    assert copying.finish() and live.has_records(live.copy_of(path))
    (event,) = events.EventReader(path).new_events()
    assert live.run_folder_of(path) in event.message


def test_what_killed_jobs_leave_on_the_host_is_bounded(tmp_path):
    paths = [attempt_with_a_ring(tmp_path) for _ in range(20)]
    for number, path in enumerate(paths[1:]):
        os.utime(path, (time.time() - 100 - number,) * 2)
    live.prune()
    assert list(filter(os.path.exists, paths)) == paths[:9]


def test_a_source_file_that_cannot_be_read_holds_a_rank_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_TIMEOUT", 0.05)
    monkeypatch.setattr(sources, "_overdue", {})
    stalled, other = tmp_path / "stalled.py", tmp_path / "other.py"
    os.mkfifo(stalled)  # opening it blocks
    other.write_text("line\n")
    assert (sources.lines_of(str(stalled)), sources.lines_of(str(other))) == ([], [])
    monkeypatch.setattr(sources, "_TIMEOUT", 60)
    open(stalled, "w").close()
    assert sources._overdue[os.getpid()].wait(60) and sources.lines_of(str(other)) == ["line\n"]
