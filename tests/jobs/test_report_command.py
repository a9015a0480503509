"""`ddpguard report` on the records of a real job."""

import json
import random
import shutil
import sys

import pytest
from support.jobs import DDPGUARD, PROGRAMS

from ddpguard._cli.main import main
from ddpguard._record import layout

HERE = PROGRAMS / "basic"


@pytest.fixture(scope="module")
def recorded(module_jobs):
    module_jobs.run(HERE / "mismatch.py", 4)
    return module_jobs.folder / "ddpguard-runs"


@pytest.fixture
def attempt(recorded, tmp_path, monkeypatch):
    """A copy of the run, as if the monitor had been killed before it gave a verdict."""
    shutil.copytree(recorded, tmp_path / "ddpguard-runs")
    monkeypatch.chdir(tmp_path)
    (folder,) = tmp_path.glob("ddpguard-runs/*/attempt-1")
    (folder / "events.jsonl").unlink()
    return folder


def reported(capsys):
    assert main(["report", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_records_alone_give_the_verdict(attempt, capsys):
    report = reported(capsys)
    (finding,) = report["findings"]
    assert (report["schema"], finding["code"], finding["culprit_ranks"]) == (
        1,
        "collective-mismatch",
        [0],
    )
    assert {"ranks", "file", "line"} <= set(finding["locations"][0])
    assert [(rank["rank"], rank["guard"]) for rank in report["ranks"]] == [
        (n, "on") for n in range(4)
    ]


def test_it_does_not_import_torch(attempt, jobs):
    job = jobs.command([sys.executable, "-X", "importtime", *DDPGUARD[1:], "report"]).wait()
    assert "error[collective-mismatch]" in job.output and " torch" not in job.output


def test_a_truncated_record_leaves_what_the_others_know(attempt, capsys):
    (ring,) = attempt.glob("rank-3.*.ring")
    ring.write_bytes(ring.read_bytes()[:5000])
    report = reported(capsys)
    assert report["findings"][0]["culprit_ranks"] == [0]
    assert "truncated" in report["notes"][0]


def test_random_damage_never_gives_a_traceback(attempt, capsys):
    rng = random.Random(0)
    files = sorted(path for path in attempt.iterdir() if path.is_file() and path.stat().st_size)
    for _ in range(150):
        path = rng.choice(files)
        whole = path.read_bytes()
        damaged = bytearray(whole)
        calls = range(layout.CALLS_AT, layout.CALLS_AT + 2 * layout.CALL.size)
        written = (
            [*range(layout.HEADER_SIZE), *calls] if path.suffix == ".ring" else range(len(whole))
        )
        for at in rng.sample(written, min(len(written), rng.choice([1, 5, 50]))):
            damaged[at] = rng.choice(b'0123456789-"\xff\x00')
        path.write_bytes(damaged)
        assert main(["report"]) in (0, 2)
        assert capsys.readouterr().err.count("\n") <= 1
        path.write_bytes(whole)


def test_a_newer_format_asks_for_an_upgrade(attempt, capsys):
    (attempt / "attempt.json").write_text('{"format": 99, "run": "x"}')
    assert main(["report", str(attempt)]) == 2
    assert "upgrade" in capsys.readouterr().err
