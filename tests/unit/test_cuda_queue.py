"""The polling of queued CUDA calls, with events that the test completes by hand."""

from types import SimpleNamespace

import pytest

from ddpguard._capture import torch_compat
from ddpguard._capture.comms.queues import Queues
from ddpguard._capture.core.recorder import encode
from ddpguard._model import facts, view


@pytest.fixture
def events(monkeypatch):
    recorded = []

    class Event:
        def record(self, stream):
            self.is_done = False
            recorded.append(self)

        def query(self):
            return self.is_done

    cuda = SimpleNamespace(Event=Event, current_stream=lambda device: None)
    monkeypatch.setattr(torch_compat, "torch", lambda: SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(torch_compat, "current_stream", lambda device: 0)
    return recorded


@pytest.fixture
def issue(recorder):
    cursor = recorder.cursor(facts.Channel("0|0-1|nccl", "0", "0-1", "nccl", True))

    def make():
        handle = recorder.begin(cursor, encode(view.Signature("all_reduce")), 0)
        handle.device = 0
        return handle

    return make


def test_calls_complete_in_order_and_their_events_are_used_again(events, issue):
    queues, first, second = Queues(), issue(), issue()
    queues.follow([first]), queues.follow([second])
    events[0].is_done = True
    queues.poll()
    assert (first.state, second.state) == (view.DONE, view.QUEUED)
    queues.follow([issue()])
    assert events[2] is events[0]


def test_a_message_is_not_waiting_until_its_stream_has_got_to_it(events, issue):
    queues, send = Queues(), issue()
    queues.follow([send], started=queues.event(0))
    states = []
    for event in [None, *events]:
        if event:
            event.is_done = True
        queues.poll()
        states.append(send.state)
    assert states == [view.EXPECTED, view.QUEUED, view.DONE]
