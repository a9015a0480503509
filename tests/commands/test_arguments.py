"""Bad input to a command gets one clear line and status 2, before anything is started."""

import os
import sys

import pytest

from ddpguard._cli.main import main


@pytest.fixture
def refusal(tmp_path, monkeypatch, capfd):
    """Give a function that runs a command in an empty folder and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("DDPGUARD_")]:
        monkeypatch.delenv(name)

    def run(arguments):
        with pytest.raises(SystemExit) as ended:
            sys.exit(main(arguments.split()))
        assert ended.value.code == 2
        return "".join(capfd.readouterr())

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report", "no ddpguard-runs folder"),
        ("report nowhere", "nowhere does not exist"),
        ("report .", "not a ddpguard run folder"),
        ("run", "no command given"),
        ("run --timeout soon -- true", "--timeout='soon': expected a time"),
        ("run --ignore dedlock -- true", "did you mean deadlock"),
        ("run --timout=3 -- true", "--timout"),
    ],
)
def test_bad_input_gets_one_clear_line(refusal, arguments, message):
    (line,) = refusal(arguments).splitlines()
    assert message in line


def test_a_wrong_variable_is_named(refusal, monkeypatch):
    monkeypatch.setenv("DDPGUARD_STRICT", "maybe")
    assert refusal("run -- true") == "ddpguard: DDPGUARD_STRICT='maybe': expected 1 or 0\n"
