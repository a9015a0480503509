from importlib import metadata, util

import pytest

TORCH = tuple(int(part) for part in metadata.version("torch").split(".")[:2])


def needs_torch(*oldest):
    return pytest.mark.skipif(oldest > TORCH, reason=f"needs torch {'.'.join(map(str, oldest))}")


def needs_package(name):
    """Skip without the package. Unlike `importorskip`, this spends no seconds on importing it."""
    return pytest.mark.skipif(util.find_spec(name) is None, reason=f"needs {name}")
