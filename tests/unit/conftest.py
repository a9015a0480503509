import pytest

from ddpguard._capture.recorder import Recorder
from ddpguard._record import facts
from ddpguard._record.writer import RecordWriter


@pytest.fixture
def recorder(tmp_path):
    identity = facts.Identity(0, 2)
    writer = RecordWriter(str(tmp_path), identity)
    yield Recorder(writer, identity, str(tmp_path))
    writer.close()
