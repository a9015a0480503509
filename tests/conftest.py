import shutil
import subprocess

import pytest

pytest.register_assert_rewrite("support")

from support.jobs import Jobs  # noqa: E402


@pytest.fixture
def jobs(tmp_path):
    made = Jobs(tmp_path)
    yield made
    made.close()


def _has_gpu():
    if shutil.which("nvidia-smi") is None:
        return False
    return b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60).stdout


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and not _has_gpu():
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
