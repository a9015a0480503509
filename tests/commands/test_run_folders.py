"""The folder that `ddpguard run` makes for each run."""

import os
import time

from ddpguard._record import folders


def test_old_runs_are_pruned_but_never_recent_or_foreign_ones(tmp_path):
    def make(name, age, *foreign):
        attempt = tmp_path / name / "attempt-1"
        attempt.mkdir(parents=True)
        for path in [attempt / "events.jsonl", *(tmp_path / name / file for file in foreign)]:
            path.touch()
        for path in (tmp_path / name).rglob("*"):
            os.utime(path, (time.time() - age,) * 2)

    make("2020-01-01T00-00-00", 60)
    make("2020-01-01T00-00-01", 10**6, "notes.txt")
    make("keep-this", 10**6)
    for second in range(10, 40):
        make(f"2020-01-01T00-00-{second}", 10**6)
    folders.new_run_folder(str(tmp_path))
    left = sorted(path.name for path in tmp_path.iterdir() if path.is_dir())
    assert len(left) == folders.RUNS_KEPT + 3
    assert (left[:3], left[-1]) == (
        ["2020-01-01T00-00-00", "2020-01-01T00-00-01", "2020-01-01T00-00-21"],
        "keep-this",
    )
