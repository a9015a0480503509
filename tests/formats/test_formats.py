"""Run folders that earlier releases wrote open whole. Add an archive here with each new format."""

import shutil
from pathlib import Path

import pytest

from ddpguard._cli import report
from ddpguard._record import layout


@pytest.mark.parametrize("has_verdict", [True, False])
@pytest.mark.parametrize("number", range(1, layout.FORMAT + 1))
@pytest.mark.filterwarnings("ignore:Python 3.14 will:DeprecationWarning")
def test_a_stored_run(tmp_path, number, has_verdict):
    shutil.unpack_archive(str(Path(__file__).with_name(f"{number}.tar.gz")), tmp_path)
    if not has_verdict:
        (tmp_path / "run/attempt-1/events.jsonl").unlink()
    found = report.build([str(tmp_path / "run")])
    (finding,) = found.findings
    assert (finding.code, finding.culprit_ranks) == ("collective-mismatch", [1])
    assert next((at.line, at.source) for at in finding.locations) == (9, "dist.barrier()")
    assert [(rank.rank, rank.collectives) for rank in found.ranks] == [(0, 7), (1, 7), (2, 7)]
    assert found.notes == []
