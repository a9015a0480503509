"""`ddpguard report`, and bad input to any command."""

import json
import random
import shutil
import sys

import pytest
from support.jobs import DDPGUARD, Jobs

from ddpguard._cli.main import main
from ddpguard._record import layout


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("recorded"))
    try:
        jobs.run("dist.barrier() if start() else dist.broadcast(torch.ones(1), 1)", 4)
    finally:
        jobs.close()
    return jobs.folder / "ddpguard-runs"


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
    files = sorted(path for path in attempt.iterdir() if path.stat().st_size)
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


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("report", 2, "no ddpguard-runs folder"),
        ("report nowhere", 2, "nowhere does not exist"),
        ("report .", 2, "not a ddpguard run folder"),
        ("run", 2, "no command given"),
        ("run -- no-such-command", 127, "no-such-command was not found"),
        ("run --timeout soon -- true", 2, "--timeout='soon': expected a time"),
        ("run --ignore dedlock -- true", 2, "did you mean deadlock"),
        ("run --timout=3 -- true", 2, "--timout"),
    ],
)
def test_bad_input_gets_one_clear_line(jobs, arguments, status, message):
    job = jobs.command([*DDPGUARD, *arguments.split()]).wait()
    assert (job.status, job.output.count("\n")) == (status, 1)
    assert message in job.output


def test_a_wrong_variable_is_named(jobs):
    job = jobs.command([*DDPGUARD, "run", "--", "true"], {"DDPGUARD_STRICT": "maybe"}).wait()
    assert (job.status, job.output) == (2, "ddpguard: DDPGUARD_STRICT='maybe': expected 1 or 0\n")
