from types import SimpleNamespace

import pytest

from ddpguard._capture.core import accelerator
from ddpguard._capture.core.recorder import Recorder
from ddpguard._capture.core.status import RankStatus
from ddpguard._model import facts
from ddpguard._record.writer import RecordWriter


@pytest.fixture
def recorder(tmp_path):
    identity = facts.Identity(0, 2)
    writer = RecordWriter(str(tmp_path), identity)
    yield Recorder(writer, identity, RankStatus(facts.Status()))
    writer.close()


class HandDrivenGpu:
    """Stands in for an accelerator. The test says how many recorded events it has passed."""

    kind = "cuda"

    def __init__(self):
        self.recorded, self.passed, self.queries = [], 0, 0

    def new_event(self):
        return SimpleNamespace(elapsed_time=lambda _: 20)

    def record(self, event, stream):
        event.number = len(self.recorded)
        self.recorded.append(event)

    def has_passed(self, event):
        self.queries += 1
        return event.number < self.passed

    def stream_id(self, device):
        return 0

    current_stream = stream_id

    def is_capturing(self):
        return False


@pytest.fixture
def gpu(monkeypatch):
    made = HandDrivenGpu()
    monkeypatch.setattr(accelerator, "cuda", lambda: made)
    return made
