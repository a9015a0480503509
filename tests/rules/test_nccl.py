"""What works on NCCL is not taken for a fault, and its faulty twin still is."""

import pytest
from support.records import Rank, channel, found

from ddpguard._model import view

FIRST, SECOND = (channel([0, 1], name, "nccl") for name in "12")
MAIN, SIDE = 1, 2  # streams


def pair(backend="nccl"):
    return [Rank(number, 2, channel([0, 1], backend=backend)) for number in range(2)]


def test_a_free_host_may_make_its_call_in_any_stream():
    first, second = pair()
    first.receives(1, view.QUEUED, group=FIRST, stream=SIDE)
    second.queues(on=SECOND, stream=MAIN).sends(0, view.QUEUED, group=FIRST, stream=MAIN)
    assert found([first, second]) == []
    first.queues(on=SECOND, stream=SIDE)
    assert found([first, second]) == [("error", "deadlock", [0, 1])]


@pytest.mark.parametrize(("flags", "count"), [(view.OTHER_STREAM, 0), (0, 1)])
def test_a_call_runs_behind_the_stream_that_it_was_issued_in(flags, count):
    first, second = pair()
    first.queues(on=FIRST, stream=MAIN).queues(on=SECOND, stream=MAIN, flags=flags)
    second.queues(on=SECOND, stream=MAIN).queues(on=FIRST, stream=MAIN)
    assert len(found([first, second])) == count


@pytest.mark.parametrize(("op", "count"), [("PREMUL_SUM", 0), ("SUM", 1)])
def test_an_average_is_a_scaled_sum(op, count):
    calls = [view.Signature("all_reduce", "float32", 4, each) for each in ("AVG", op)]
    assert len(found([rank.call(call) for rank, call in zip(pair(), calls)])) == count


@pytest.mark.parametrize(
    ("backend", "dtype", "elements", "severities"),
    [
        ("nccl", "uint8", 16, []),
        ("nccl", "int32", 4, ["warning"]),
        ("nccl", "uint8", 4, ["error"]),
        ("gloo", "int32", 4, ["error"]),
    ],
)
def test_a_broadcast_moves_bytes(backend, dtype, elements, severities):
    first, second = pair(backend)
    first.call(view.Signature("broadcast", "float32", 4, root=0))
    second.call(view.Signature("broadcast", dtype, elements, root=0))
    assert [severity for severity, _, _ in found([first, second])] == severities
