import pytest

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
