"""Records the values of `assert_same`, for the monitor to compare."""

from __future__ import annotations

import dataclasses
import enum
import logging
import os
import re
import zlib
from typing import Any, Callable

from ddpguard._capture import sites, torch_access
from ddpguard._capture.training import fingerprints, nesting
from ddpguard._capture.training.history import History
from ddpguard._capture.training.readings import Readings
from ddpguard._record.training import Claim

_MOST_KEYS, _MOST_VISITS, _DETAILED = 32, 5_000_000, 2
_LONGEST_TEXT, _LONGEST_LEAVES = 60, 12_000
_MEAN = re.compile(r" with mean \S+(?= #)")  # its rounding depends on the device and the layout
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def _digest(text: str, start: int = 0) -> int:
    return zlib.crc32(text.encode(errors="backslashreplace"), start)


def _brief(text: str) -> str:
    text = " ".join(text.split("\t")).replace("\n", " ")
    return (
        text
        if len(text) <= _LONGEST_TEXT
        else f"{text[: _LONGEST_TEXT - 15]}... #{_digest(text):x}"
    )


def _spell(value: Any) -> str:
    if isinstance(value, (set, frozenset)):
        return "{" + ", ".join(sorted(map(_spell, value))) + "}"
    if type(value).__name__ == "ndarray" and value.dtype.kind != "O":
        return f"{value.dtype}{list(value.shape)} #{zlib.crc32(value.tobytes()):x}"
    if (
        type(value).__module__ == "numpy"
        and not hasattr(value, "__len__")
        and hasattr(value, "item")
    ):
        return repr(value.item())
    if isinstance(value, logging.Logger):
        return "a logger"
    if isinstance(value, torch_access.torch().device):
        return str(value.type)  # each rank has its own index
    return str(value) if isinstance(value, enum.Enum) else _ADDRESS.sub("", repr(value))


def _leaves(value: Any) -> list[tuple[str, Any]]:
    """A module stands for its parameters."""
    found = []
    for path, leaf in nesting.leaves(value, "", _MOST_VISITS):
        if isinstance(leaf, torch_access.torch().nn.Module):
            found += [(f"{path}.{name}", tensor) for name, tensor in leaf.named_parameters()]
        else:
            found.append((path, leaf))
    return found


def _measure(leaf: Any) -> tuple[str, Any]:
    """A text, and for a tensor also its digest and mean, still on its device."""
    torch = torch_access.torch()
    if not isinstance(leaf, torch.Tensor):
        return _spell(leaf), None
    text = f"{str(leaf.dtype).replace('torch.', '')}{list(leaf.shape)}"
    tensor = torch_access.as_plain(leaf).detach()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if not torch_access.is_readable(tensor):
        return text, None
    digest = fingerprints.exact_digest(tensor) & (1 << 48) - 1
    return text, torch.stack((digest.double(), tensor.double().mean()))


def _spell_all(readings: Readings, value: Any, receive: Callable[[dict[str, str]], None]) -> None:
    texts: dict[str, str] = {}
    numbers: dict[str, Any] = {}
    for spelled, leaf in _leaves(value):
        path = _ADDRESS.sub("", spelled)
        try:
            texts[path], pair = _measure(leaf)
        except (AttributeError, RuntimeError, TypeError, ValueError):  # lazy, or a faulty repr
            texts[path], pair = type(leaf).__name__, None
        if pair is not None:
            numbers[path] = pair
    missing = set(numbers)

    def collect(path: str) -> Callable[[Any], None]:
        def fill(found: Any) -> None:
            texts[path] += f" with mean {found[1]:.5g} #{int(found[0]):x}"
            missing.discard(path)
            if not missing:
                receive(texts)

        return fill

    for path, pair in numbers.items():
        readings.read(pair, collect(path))
    if not numbers:
        receive(texts)


class Claims:
    def __init__(self, readings: Readings, on_change: Callable[[bool], None]) -> None:
        self._readings, self._on_change = readings, on_change
        self._kept: dict[str, History[Claim]] = {}
        self._counts: dict[str, int] = {}

    @property
    def all(self) -> tuple[Claim, ...]:
        return tuple(claim for kept in list(self._kept.values()) for claim in kept.items)

    def add(self, name: str, value: Any, step: int) -> bool:
        """False if there is no room for another name."""
        site = dataclasses.replace(here := sites.here(), frames=here.frames[:1])
        # By line too, so that a call on some ranks only cannot shift the others.
        line = "".join(f" {os.path.basename(f.file)}:{f.line}" for f in site.frames)
        key = name[:_LONGEST_TEXT] + line
        if key not in self._counts and len(self._counts) >= _MOST_KEYS:
            return False
        number = self._counts[key] = self._counts.get(key, 0) + 1
        blank = Claim(key, name[:_LONGEST_TEXT], number, step, 0, 0, site=site)
        _spell_all(self._readings, value, lambda texts: self._keep(blank, texts))
        return True

    def _keep(self, blank: Claim, texts: dict[str, str]) -> None:
        kept = self._kept.setdefault(blank.key, History(recent=4, older=4))
        digest = 0
        for path in sorted(texts):
            digest = _digest(f"{path}\t{_MEAN.sub('', texts[path])}\n", digest)
        earlier = kept.items[-1] if kept.numbered else None
        text = _brief(texts[""]) if "" in texts else f"{len(texts)} values #{digest:x}"
        lines = (f"{_brief(path)}\t{_brief(texts[path])}\n" for path in list(texts)[:400] if path)
        claim = dataclasses.replace(
            blank,
            digest=digest,
            history=_digest(str(earlier.digest), earlier.history) if earlier else 0,
            text=text,
            leaves="".join(lines)[:_LONGEST_LEAVES].rpartition("\n")[0],
        )
        kept.numbered = tuple(
            (n, c if n == 1 or n > claim.number - _DETAILED else dataclasses.replace(c, leaves=""))
            for n, c in kept.numbered
        )
        kept.add(claim.number, claim)
        self._on_change(claim.number <= _DETAILED)
