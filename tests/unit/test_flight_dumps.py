import pickle

import pytest
from support.flight_dumps import load

from ddpguard._capture.process.flight_recorder import for_analyser
from ddpguard._outputs.flight_dumps import describe
from ddpguard._record import flight_dumps, live


def dump_of(count):
    return pickle.dumps({"entries": [{"record_id": n} for n in range(count)]}, protocol=2)


def test_a_dump_of_nccl_is_kept_as_torch_made_it():
    assert for_analyser(dump_of(3), "nccl") == dump_of(3)
    assert for_analyser(dump_of(0), "nccl") is None


def test_a_large_dump_keeps_its_latest_calls(monkeypatch):
    monkeypatch.setattr(flight_dumps, "MOST_BYTES", 1000)
    kept = for_analyser(dump_of(1000), "nccl")
    assert len(kept) <= 1000 and load(kept)["entries"][-1] == {"record_id": 999}
    monkeypatch.setattr(flight_dumps, "MOST_BYTES", 1)
    assert for_analyser(dump_of(1000), "nccl") is None


def test_a_failed_write_leaves_no_part_of_a_file(tmp_path):
    with pytest.raises(TypeError):
        flight_dumps.write(str(tmp_path), flight_dumps.name_of("nccl", 0), "not bytes")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_removed_attempt_stays_removed(tmp_path):
    with pytest.raises(FileNotFoundError):
        flight_dumps.write(str(tmp_path / "gone"), flight_dumps.name_of("nccl", 0), b"dump")
    assert list(tmp_path.iterdir()) == []


def test_dumps_are_removed_with_their_records(tmp_path):
    for backend in flight_dumps.BACKENDS:
        for rank in (0, 1):
            flight_dumps.write(str(tmp_path), flight_dumps.name_of(backend, rank), b"dump")
    live.remove_records([str(tmp_path / "rank-0.70")])
    assert flight_dumps.ranks_in(str(tmp_path), "nccl") == [1]
    live.remove_records([str(tmp_path / "rank-1.71")])
    assert list(tmp_path.iterdir()) == []


def test_many_hosts_get_one_line():
    line = describe([f"/job/run/attempt-{n}" for n in (1, 2, 3)], "nccl", "/job")
    assert line.endswith(" run/attempt-1/flight-recorder/nccl and 2 more such folders")
