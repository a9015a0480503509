"""Fingerprints, the choice of samples, and the GPU's timing, with events completed by hand."""

import collections
import math
from types import SimpleNamespace

import pytest
import torch

from ddpguard._capture import torch_access
from ddpguard._capture.training import fingerprints, nesting
from ddpguard._capture.training.history import History, is_due
from ddpguard._capture.training.pace import Stopwatch
from ddpguard._capture.training.readings import Readings

WEIGHTS = torch.randn(64, 32, 3, 3, generator=torch.Generator().manual_seed(0))


def take(*tensors):
    found = []
    fingerprints.take(Readings(), tensors, found.extend)
    return found


def test_a_fingerprint_moves_as_much_as_its_tensor():
    noise = WEIGHTS.flip(0)
    same, rounded, moved, scaled = take(
        WEIGHTS, *(WEIGHTS + s * noise for s in (1e-7, 1e-2)), WEIGHTS * 1.01
    )
    assert abs(rounded - same) < 1e-6 and 1e-4 < abs(moved - same) < 0.1
    assert scaled - same == pytest.approx(math.log(1.01), rel=1e-3)


def test_any_tensor_gets_a_number_and_only_a_bad_one_gets_nan():
    odd = [
        WEIGHTS.half(),
        WEIGHTS.bfloat16(),
        WEIGHTS > 0,
        WEIGHTS.to(memory_format=torch.channels_last),
        WEIGHTS[::2, 3:],
        torch.ones(()).expand(9000),
        torch.zeros(()),
        torch.full((3,), 3e38),
    ]
    unreadable = [None, torch.empty(0), torch.eye(2).to_sparse(), torch.empty(2, device="meta")]
    assert all(math.isfinite(number) and number for number in take(*odd))
    assert take(*unreadable) == [0.0] * 4
    assert [math.isnan(n) for n in take(torch.tensor([1, math.inf]), torch.ones(9))] == [
        True,
        False,
    ]


def test_the_exact_digest_sees_one_bit_and_the_order():
    data = torch.arange(600_000.0)
    nudged = data.clone()
    nudged[-1] += 1 / 16
    tensors = [data, nudged, data.flip(0), data.clone()]
    assert len({int(fingerprints.exact_digest(tensor)) for tensor in tensors}) == 3


def test_nested_values_are_found_without_running_the_scripts_code():
    class Counting(dict):
        def items(self):
            raise AssertionError

    loop = []
    loop.append(loop)
    value = collections.UserDict(a=Counting(b=(1, SimpleNamespace(c=2))), d=iter([3]), e=loop)
    paths = [path for path, _ in nesting.leaves(value, "x", 100)]
    assert paths == ["x['a']['b'][0]", "x['a']['b'][1].c", "x['d']"]


@pytest.mark.parametrize("lag", [100, 1000, 10_000])
def test_histories_of_ranks_seen_at_different_moments_overlap(lag):
    ahead, behind = History(12, 16), History(12, 16)
    for count in filter(is_due, range(1, 100_000)):
        ahead.add(count, count)
        behind.add(count, count) if count < 100_000 - lag else None
    shared = sorted(set(ahead.items) & set(behind.items))
    assert len(ahead.items) == 29 and shared[0] == 1
    assert shared[-2] > 100_000 - 2 * lag - 1000


def test_on_a_gpu_the_wait_is_read_from_events_once_they_are_complete(monkeypatch):
    done = []
    event = SimpleNamespace(
        record=lambda _: None, query=lambda: bool(done), elapsed_time=lambda _: 20
    )
    cuda = SimpleNamespace(Event=lambda: event, current_stream=lambda _: None)
    monkeypatch.setattr(torch_access, "torch", lambda: SimpleNamespace(cuda=cuda))
    recorder, readings = SimpleNamespace(waited=0.0, spans=None), Readings()
    stopwatch = Stopwatch(recorder, readings, lambda _: None)
    for step in range(1, 33):
        if recorder.spans is not None:
            recorder.spans += [(event, event)] * 2
        stopwatch.after_reduction(step, step, 0)
    readings.poll()
    assert stopwatch.paces == ()
    done.append(True)
    readings.poll()
    assert [(pace.step, pace.waited) for pace in stopwatch.paces] == [(32, 0.04)]
