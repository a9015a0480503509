"""No secret reaches a record, and none comes out of a record or a log that holds one."""

import pytest
from support.jobs import PROGRAMS
from support.records import site, told, world

from ddpguard._capture.core import exceptions
from ddpguard._capture.process import launcher
from ddpguard._cli.main import main
from ddpguard._model import facts
from ddpguard._model.finding import Finding, Location, Stack
from ddpguard._model.training import AssertedValue, Training
from ddpguard._record import codec, events, folders, layout, traces
from ddpguard._record.writer import RecordWriter

SECRET = "Canary" + "0Ab1Cd2Ef3Gh4Ij5Kl6Mn7Op8Qr9St"
URL = f"https://me:{SECRET}@hub.example/data"
LINE = f'login(token="{SECRET}")'


def unmasked_claims(rank):
    leaves = f"['lr']\t0.1\n['api_key']\t'{SECRET}{rank == 1}'"
    return Training(
        claims=(AssertedValue("config", "config", 1, 0, int(rank == 1), 0, "2 values", leaves),)
    )


@pytest.fixture
def unmasked_run(tmp_path, monkeypatch):
    at = site(9, (8, f'if password == "{SECRET}"'), text=LINE)
    differs = f"config['api_key'] is '{SECRET}' on rank 1, '{SECRET}2' on ranks 0, 2"
    findings = [
        Finding(
            "values-differ",
            "error",
            "proven",
            f"`config` differs between ranks: {differs}",
            [1],
            evidence=[differs],
        ),
        Finding(
            "rank-raised",
            "error",
            "proven",
            f"rank 0 raised OSError: {URL}",
            [0],
            [Location([0], "train.py", 9, LINE)],
            [URL],
            URL,
            [Stack(URL, [f"train.py:9 in main: {LINE}"])],
        ),
    ]
    with monkeypatch.context() as unmasked:
        unmasked.setattr(codec, "_without_secrets", lambda _, fields: fields)
        attempt = folders.new_attempt(str(tmp_path / "run"), folders.describe_attempt())
        for rank in range(3):
            writer = RecordWriter(
                attempt, facts.Identity(rank, 3, "node", facts.Process(rank + 1, 1))
            )
            error = facts.Raised("OSError", URL, at)
            writer.publish(layout.STATUS_AREA, facts.Status(facts.READY, uncaught=error))
            writer.publish(layout.STACKS_AREA, facts.Stacks(1.0, (facts.Thread(URL, at),) * 2))
            writer.publish(layout.SECTIONS_AREA, facts.Sections((facts.Section(URL),)))
            writer.publish(layout.TRAINING_AREA, unmasked_claims(rank))
            writer.reveal()
            writer.close()
        for finding in findings:
            events.append(attempt, events.Event(events.FINDING, finding=finding))
        events.append(attempt, events.Event(events.NOTE, URL))
    assert SECRET in (tmp_path / "run/attempt-1/events.jsonl").read_text()
    return tmp_path / "run"


@pytest.mark.parametrize("has_findings", [True, False])
@pytest.mark.parametrize(
    "command",
    ["report", "report --json", "report --markdown", "report --html page", "status --stacks"],
)
def test_a_run_without_masks_is_masked_when_shown(
    unmasked_run, command, has_findings, capsys, monkeypatch
):
    monkeypatch.chdir(unmasked_run.parent)
    if not has_findings:
        (unmasked_run / "attempt-1/events.jsonl").unlink()
    assert main([*command.split(), "run"]) == 0
    shown = capsys.readouterr().out or (unmasked_run.parent / "page").read_text()
    assert "Canary" not in shown and "***" in shown


def test_claims_without_masks_are_compared_as_ever():
    ranks = world(3)
    for rank in ranks:
        rank.training = codec.loads(Training, codec.dumps(unmasked_claims(rank.rank)))
    assert "config['api_key'] is *** on rank 1, *** on ranks 0, 2" in told(ranks)


@pytest.mark.parametrize(
    "record",
    [
        facts.Section(URL),
        facts.Thread(URL, facts.CallSite()),
        facts.CallSite(module=URL, role=facts.FrameworkLabel(URL, URL, URL)),
        facts.Status(
            off=URL, loop_end=facts.LoopEnd(URL, URL), rosters=[facts.NameSet(URL, (URL,))]
        ),
        facts.Rendezvous(values={"host": URL}, port_owner=URL),
        facts.Identity(0, 1, environ={"MASTER_ADDR": URL}),
        events.Event(events.NOTE, URL),
    ],
)
def test_free_text_is_masked_as_it_is_written(record):
    assert codec.dumps(record).count(b"https://***@hub") == repr(record).count(URL)


@pytest.mark.parametrize("place", [740, 2500, 100_000])
def test_a_message_is_masked_before_it_is_cut(place):
    message = f"{'x' * place} {URL} {'y ' * 2000} hf_{SECRET} {'z' * 730}"
    kept = exceptions.describe(OSError(message)).message
    assert "Canary"[:4] not in kept and SECRET[-4:] not in kept and "\n...\n" in kept


def test_source_is_masked_before_it_is_cut_also_behind_a_trace(tmp_path):
    script, long = tmp_path / "train.py", f"{'x' * 100} or 'hf_{SECRET}'"
    script.write_text(f"for _ in {long}:\n    if not {long}:\n        call({long})\n")
    frame = traces.site(f'Thread 0x1:\n  File "{script}", line 3 in main\n').frames[0]
    assert ["***" in part.text for part in (frame, *frame.blocks)] == [True] * 3


@pytest.mark.parametrize("address", ["node", "node:23456", f"node:23456?sig={SECRET}"])
def test_a_rendezvous_address_loses_its_password(address):
    import torch  # noqa: F401 - `describe` asks it for its version

    values = launcher.describe({"init_method": f"tcp://me:{SECRET}@{address}"}).values
    assert values["host"] == "node" and SECRET not in repr(values)


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_explain_quotes_no_secret(tmp_path, form, capsys):
    log = tmp_path / "job.log"
    log.write_text(
        "[rank1]: Traceback (most recent call last):\n"
        '[rank1]:   File "/job/train.py", line 9, in main\n'
        f"[rank1]:     {LINE}\n"
        f"[rank1]: OSError: {'x' * 265} {URL}\n"
    )
    assert main(["explain", str(log), *form]) == 0
    shown = capsys.readouterr().out
    assert "Cana" not in shown and "login(token=" in shown and "rank-raised" in shown


def test_a_job_leaves_no_secret_in_its_folder(jobs):
    job = jobs.run(PROGRAMS / "harmless/holds_secrets.py", 1)
    job.verdict("rank-raised", [0], "https://***@hub.example")
    files = [path for path in (jobs.folder / "ddpguard-runs").rglob("*") if path.is_file()]
    assert "report.html" in [path.name for path in files]
    assert [path.name for path in files if b"Canary" in path.read_bytes()] == []
