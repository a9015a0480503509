"""The following of calls through a stream, with events that the test completes by hand."""

import random

import pytest

from ddpguard._capture.comms import calls, completion
from ddpguard._capture.core import accelerator, streams
from ddpguard._capture.core.recorder import HOLDS, encode
from ddpguard._model import facts, view
from ddpguard._record import layout


@pytest.fixture
def issue(recorder, gpu):
    cursor = recorder.cursor(facts.Channel("0|0-1|nccl", "0", "0-1", "nccl", True))
    recorder.streams.gpu = gpu

    def make(is_awaited=True):
        stream = recorder.streams.current(0)
        handle = recorder.begin(cursor, encode(view.Signature("all_reduce")), 0, stream=stream)
        completion.note_return([handle]) if is_awaited else calls.mark_open([handle])
        return handle

    return make


def progress(handle):
    flags = map(handle.is_on_gpu, (layout.BEGUN_OFFSET, layout.HOLDS_OFFSET))
    return handle.state, *flags


@pytest.mark.parametrize("seed", range(4))
def test_a_few_queries_tell_how_far_the_gpu_has_got(recorder, gpu, issue, seed):
    handles = [issue() for _ in range(200)]
    gpu.passed, gpu.queries = random.Random(seed).randrange(401), 0
    recorder.streams.poll()
    assert [h.state == view.DONE for h in handles] == [2 * n + 1 < gpu.passed for n in range(200)]
    assert [progress(h)[1] for h in handles] == [2 * n < gpu.passed for n in range(200)]
    assert gpu.queries <= 10


def test_an_asynchronous_call_holds_its_stream_only_once_that_gets_to_the_wait(
    recorder, gpu, issue
):
    handle, seen = issue(is_awaited=False), []
    recorder.streams.current(0).mark(calls.markers([handle], HOLDS))
    completion.note_return([handle])
    for gpu.passed in range(4):
        recorder.streams.poll()
        seen.append(progress(handle))
    queued = [(view.QUEUED, False, False), (view.QUEUED, True, False), (view.QUEUED, True, True)]
    assert seen == [*queued, (view.DONE, True, True)]


def test_events_are_used_again_without_any_heartbeat(gpu, issue):
    gpu.passed = 1 << 30
    for _ in range(3000):
        issue()
    assert len(set(map(id, gpu.recorded))) == 512


def test_a_call_that_gets_no_event_is_not_taken_for_stuck(monkeypatch, issue):
    monkeypatch.setattr(streams, "_MOST_EVENTS", 2)
    assert [issue().state, issue().state] == [view.QUEUED, view.DONE]


def test_nothing_is_queried_during_a_graph_capture_and_no_wait_ages(recorder, gpu, issue):
    handle, graph = issue(), object()
    gpu.passed = 2
    accelerator.wrap_capture_begin(lambda _: None)(graph)
    recorder.streams.poll()
    during = gpu.queries, handle.state, recorder.streams.progress_at > 0
    accelerator.wrap_capture_end(lambda _: None)(graph)
    recorder.streams.poll()
    assert (during, handle.state) == ((0, view.QUEUED, True), view.DONE)
