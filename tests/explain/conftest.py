import json

import pytest

from ddpguard._cli import explain as command


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    """Gives the JSON for one log, or for a dict of file names and logs."""
    monkeypatch.chdir(tmp_path)

    def run(logs):
        logs = logs if isinstance(logs, dict) else {"job.log": logs}
        for name, log in logs.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(log if isinstance(log, bytes) else log.encode())
        assert command.main(list(logs), True) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def verdict(explain):
    """Gives the root cause's code, confidence and culprits, or None."""

    def run(logs):
        findings = explain(logs)["findings"]
        return next(((f["code"], f["confidence"], f["culprit_ranks"]) for f in findings), None)

    return run
