"""Fingerprints of what goes into a model."""

from __future__ import annotations

import zlib
from typing import Any, Callable, Tuple

from ddpguard._capture import torch_access
from ddpguard._capture.training import fingerprints, nesting
from ddpguard._capture.training.readings import Readings

Inputs = Tuple[Any, Any]  # a forward pass's arguments and keywords

_MOST_VISITS, _MOST_TENSORS = 256, 12


def _leaves(inputs: Inputs) -> list[tuple[str, Any]]:
    named = [*((f"input {n}", value) for n, value in enumerate(inputs[0])), *inputs[1].items()]
    found = (leaf for name, value in named for leaf in nesting.leaves(value, name, _MOST_VISITS))
    return [(path, torch_access.as_plain(value)) for path, value in found]


def tensors_of(inputs: Inputs) -> list[tuple[str, Any]]:
    return [leaf for leaf in _leaves(inputs) if torch_access.is_readable(leaf[1])]


def _digest_of_the_rest(values: list[Any]) -> int:
    """Text and arrays, which some models take in place of tensors."""
    digest = 0
    for value in values:
        if type(value) is str:
            digest = zlib.crc32(value.encode(errors="replace"), digest)
        elif type(value).__name__ == "ndarray" and value.dtype.kind in "biuf":
            stride = value.size // fingerprints.ELEMENTS | 1
            digest = zlib.crc32(value.flat[::stride].tobytes(), digest)
    return digest


def take(readings: Readings, inputs: Inputs, receive: Callable[[str], None]) -> None:
    """`receive` gets a word for each input."""
    values = [value for _, value in _leaves(inputs)]
    # A lone number is a step or a rate, far more often than it is the data.
    tensors = [value for value in values if torch_access.is_readable(value) and value.numel() > 1]
    tensors = sorted(tensors, key=lambda tensor: -tensor.numel())[:_MOST_TENSORS]
    rest = _digest_of_the_rest(values)

    def spell(found: list[float]) -> None:
        digests = [rest, *(zlib.crc32(b"%.10g" % number) for number in found)]
        receive(" ".join(f"{digest & 0xFFFFFF:x}" for digest in digests))

    fingerprints.take(readings, tensors, spell)
