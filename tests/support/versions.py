from importlib import metadata

import pytest

TORCH = tuple(int(part) for part in metadata.version("torch").split(".")[:2])


def needs_torch(*oldest):
    return pytest.mark.skipif(oldest > TORCH, reason=f"needs torch {'.'.join(map(str, oldest))}")
