"""Reduces tensors to a few numbers, on their own device. Call these with gradients off."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

from ddpguard._capture import torch_compat
from ddpguard._capture.core.state import guard
from ddpguard._capture.torch_types import Device, Tensor
from ddpguard._capture.training.device_reads import DeviceReads

ELEMENTS = 4096  # of each tensor, evenly spread, so the cost does not grow with the model
_TENSORS_AT_ONCE, _BYTES_AT_ONCE = 64, 1 << 20
_NOISE_FLOOR = 1e-6
_SUMS = 32


def spread(tensor: Tensor, most: int = ELEMENTS) -> Tensor:
    """Return up to `most` elements: as a view, if the tensor is dense."""
    count = tensor.numel()
    stride = 1 if count <= most else -(-count // most) | 1  # odd, so as not to follow one column
    if not torch_compat.is_dense(tensor):
        places = torch_compat.torch().arange(0, count, stride, device=tensor.device)
        return tensor.reshape(-1) if stride == 1 else tensor.take(places)  # no whole copy
    return tensor.as_strided((-(-count // stride),), (stride,))


def _project(tensors: Sequence[Tensor], with_sums: bool) -> Any:
    """Return a row for each tensor, in float64, so that the order of summation does not show."""
    torch = torch_compat.torch()
    views = [spread(tensor) for tensor in tensors]
    width = -(-max(view.numel() for view in views) // _SUMS) * _SUMS
    padding = views[0].new_zeros(width)
    padded = [part for view in views for part in (view, padding[view.numel() :])]
    rows = torch.cat(padded).view(len(views), width).double()
    weighted = rows * torch.arange(width, dtype=torch.float64, device=rows.device).cos_()
    columns = [weighted.sum(1, keepdim=True), (rows * rows).sum(1, keepdim=True)]
    if with_sums:
        columns.append(weighted.view(len(views), -1, _SUMS).sum(1))
    return torch.cat(columns, 1)


def _fingerprint(projection: float, squares: float) -> float:
    """Return a number that moves about as much as the tensor does, relative to its size."""
    if not math.isfinite(squares):
        return math.nan
    norm = math.sqrt(max(0.0, squares)) + _NOISE_FLOOR
    if squares < 0 or not abs(projection) <= norm * ELEMENTS:
        return 0.0  # no tensor gives this: the device did not compute it
    return projection / norm + math.log(norm)


def take(
    reads: DeviceReads, tensors: Sequence[Tensor | None], receive: Callable[[list[float]], None]
) -> None:
    """Give `receive` a number for each: NaN if it is not finite, 0 if it cannot be read."""
    _take(reads, tensors, False, lambda found, _: receive(found))


def take_with_sums(
    reads: DeviceReads,
    tensors: Sequence[Tensor | None],
    receive: Callable[[list[float], list[float]], None],
) -> None:
    """Do as `take` does, and add sums that are linear in the elements, so they show a direction."""
    _take(reads, tensors, True, receive)


def _take(
    reads: DeviceReads,
    tensors: Sequence[Any],
    with_sums: bool,
    receive: Callable[[list[float], list[float]], None],
) -> None:
    places: dict[tuple[Device, object], list[int]] = {}
    for place, tensor in enumerate(tensors):
        if torch_compat.is_readable(tensor):
            places.setdefault((tensor.device, tensor.dtype), []).append(place)
    batches = [
        alike[start : start + _TENSORS_AT_ONCE]
        for alike in places.values()
        for start in range(0, len(alike), _TENSORS_AT_ONCE)
    ]
    try:
        projections = [_project([tensors[n] for n in batch], with_sums) for batch in batches]
    except RuntimeError:  # no memory to spare, or storage that a framework has freed
        guard.note_unchecked("some samples of weights or batches could not be read")
        return
    found, missing = [0.0] * len(tensors), set(range(len(batches)))
    terms: dict[int, list[float]] = {}

    def collect(number: int) -> Callable[[Any], None]:
        def fill(rows: Any) -> None:
            for place, row in zip(batches[number], rows):
                found[place] = _fingerprint(row[0], row[1])
                if with_sums and found[place] and math.isfinite(found[place]):
                    turn = 2 + place % _SUMS  # or all short tensors would share the first sums
                    terms[place] = row[turn:] + row[2:turn]
            missing.discard(number)
            if not missing:
                receive(found, list(map(sum, zip(*(terms[place] for place in sorted(terms))))))

        return fill

    for number, projection in enumerate(projections):
        reads.read(projection, collect(number))
    if not batches:
        receive(found, [])


def exact_digest(tensor: Tensor) -> Any:
    """Return an int64 scalar that depends on every byte and its place."""
    torch = torch_compat.torch()
    data = tensor.new_empty(tensor.shape).copy_(tensor).view(-1).view(torch.uint8)
    digest = torch.zeros((), dtype=torch.int64, device=data.device)
    mixed = torch.arange(1, min(len(data), _BYTES_AT_ONCE) + 1, device=data.device) * 2654435761
    weights = (mixed * mixed ^ (mixed >> 7)) | 1
    for chunk in torch.split(data, _BYTES_AT_ONCE):
        digest = digest * 1000003 + (chunk * weights[: len(chunk)]).sum()
    return digest
