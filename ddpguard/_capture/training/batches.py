"""Takes fingerprints of what goes into a model."""

from __future__ import annotations

import dataclasses
import math
import zlib
from typing import Any, Callable, Tuple

from ddpguard._capture import torch_compat
from ddpguard._capture.torch_types import Device, Tensor
from ddpguard._capture.training import fingerprints, nesting
from ddpguard._capture.training.device_reads import DeviceReads
from ddpguard._model.training import UNREAD, Sample

Inputs = Tuple[Any, Any]  # a forward pass's arguments and keywords

_MOST_VISITS, _MOST_TENSORS = 256, 12


def _leaves(inputs: Inputs) -> list[tuple[str, Any]]:
    named = [*((f"input {n}", value) for n, value in enumerate(inputs[0])), *inputs[1].items()]
    found = (leaf for name, value in named for leaf in nesting.leaves(value, name, _MOST_VISITS))
    return [(path, torch_compat.as_plain(value)) for path, value in found]


def tensors_of(inputs: Inputs) -> list[tuple[str, Tensor]]:
    return [leaf for leaf in _leaves(inputs) if torch_compat.is_readable(leaf[1])]


def _measure_the_rest(leaves: list[tuple[str, Any]]) -> tuple[int, int]:
    """Return a digest and a size for the text, arrays and lists that stand in for tensors."""
    digest = size = 0
    for path, value in leaves:
        kind = type(value)
        if kind is str:
            data, count = value.encode(errors="replace"), value.count(" ") + 1
        elif (kind is int or kind is float) and path.rstrip("]")[-1:].isdigit() and path[-1] == "]":
            data, count = b"%d" % hash(value if value == value else 0), 1
        elif (kind.__module__, kind.__name__) == (
            "numpy",
            "ndarray",
        ) and value.dtype.kind in "biuf":
            data, count = (
                value.flat[:: value.size // fingerprints.ELEMENTS | 1].tobytes(),
                value.size,
            )
        else:
            continue
        digest, size = zlib.crc32(data, digest), size + count
    return digest, size


def _elements(value: Any) -> int:
    try:
        return int(value.numel()) if issubclass(type(value), torch_compat.torch().Tensor) else 0
    except (RuntimeError, TypeError):  # a subclass with no size of its own
        return 0


def random_state(device: Device) -> Any:
    """Return a copy of the generators' state, which is on the host. It draws no number."""
    torch = torch_compat.torch()
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return torch.cat([generator.get_state() for generator in generators])


def take(
    reads: DeviceReads, inputs: Inputs, loss: Any, moment: Sample, receive: Callable[[Sample], None]
) -> None:
    """Give `receive` the moment with a word and a size for each input, and `loss`, if any."""
    leaves = _leaves(inputs)
    # A lone number is a step or a rate, far more often than it is the data.
    tensors = [value for _, value in leaves if _elements(value) > 1]
    tensors = sorted(tensors, key=lambda tensor: -_elements(tensor))[:_MOST_TENSORS]
    are_read = list(map(torch_compat.is_readable, tensors))
    rest, size = _measure_the_rest(leaves)
    sizes = " ".join(map(str, [size, *map(_elements, tensors)]))
    has_loss = torch_compat.is_readable(loss) and loss.numel() == 1

    def spell(found: list[float]) -> None:
        digests = [rest, *(zlib.crc32(b"%.10g" % number) for number in found[:-1])]
        words = (f"{d & 0xFFFFFF:x}" if ok else UNREAD for d, ok in zip(digests, [True, *are_read]))
        outcome = round(found[-1], 6) if has_loss and math.isfinite(found[-1]) else None
        receive(dataclasses.replace(moment, parts=" ".join(words), sizes=sizes, loss=outcome))

    fingerprints.take(reads, [*tensors, loss if has_loss else None], spell)
