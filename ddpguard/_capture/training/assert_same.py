"""Records the values of `assert_same`, for the monitor to compare."""

from __future__ import annotations

import dataclasses
import enum
import logging
import os
import re
import zlib
from typing import Any, Callable, Iterator

from ddpguard._capture import torch_compat
from ddpguard._capture.core import callsites
from ddpguard._capture.torch_types import Module, Tensor
from ddpguard._capture.training import fingerprints, nesting
from ddpguard._capture.training.device_reads import DeviceReads
from ddpguard._capture.training.history import History
from ddpguard._model import secrets
from ddpguard._model.training import AssertedValue

_MOST_KEYS, _MOST_VISITS, _DETAILED = 32, 5_000_000, 2
_LONGEST_TEXT, _END_OF_PATH, _LONGEST_LEAVES = 60, 25, 12_000
_MEAN = re.compile(r" with mean \S+(?= #)")  # its rounding depends on the device and the layout
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_OPTION = re.compile(r"'--[\w-]{1,80}'")


def _digest(text: str, start: int = 0) -> int:
    return zlib.crc32(text.encode(errors="backslashreplace"), start)


def _brief(text: str, tail: int = 0) -> str:
    text = " ".join(text.split("\t")).replace("\n", " ")
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT - 15 - tail]}...{text[len(text) - tail :]} #{_digest(text):x}"


def _spell(value: Any) -> str:
    kind = type(value)  # `isinstance` would ask the value, which wakes a lazy proxy
    if issubclass(kind, (set, frozenset)):
        members = list(set.__iter__(value) if issubclass(kind, set) else frozenset.__iter__(value))
        texts = (nesting.tried(_spell, member) or nesting.type_name(member) for member in members)
        return "{" + ", ".join(sorted(texts)) + "}"
    if kind.__name__ == "ndarray" and value.dtype.kind != "O":
        return f"{value.dtype}{list(value.shape)} #{zlib.crc32(value.tobytes()):x}"
    if kind.__module__ == "numpy" and not hasattr(value, "__len__") and hasattr(value, "item"):
        return repr(value.item())
    if issubclass(kind, logging.Logger):
        return "a logger"
    if issubclass(kind, torch_compat.torch().device):
        return str(value.type)  # each rank has its own index
    text = str(value) if issubclass(kind, enum.Enum) else _ADDRESS.sub("", repr(value))
    return str.__str__(text)  # a subclass of str would bring code of its own


def _parameters(module: Module) -> list[tuple[str, Any]]:
    return [(f".{name}", tensor) for name, tensor in module.named_parameters()]


def _leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path. A module stands for its parameters."""
    module = torch_compat.torch().nn.Module
    for path, leaf in nesting.leaves(value, "", _MOST_VISITS):
        parts = nesting.tried(_parameters, leaf) if issubclass(type(leaf), module) else None
        for name, part in [("", leaf)] if parts is None else parts:
            yield _ADDRESS.sub("", path + name), part


def _measure(leaf: Any) -> tuple[str, Any]:
    """Return a text, and for a tensor also its digest and mean, still on its device."""
    torch = torch_compat.torch()
    if not issubclass(type(leaf), torch.Tensor):
        return _spell(leaf), None
    text = f"{str(leaf.dtype).replace('torch.', '')}{list(leaf.shape)}"
    tensor = torch_compat.as_plain(leaf).detach()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if not torch_compat.is_readable(tensor):
        return text, None
    digest = fingerprints.exact_digest(tensor) & (1 << 48) - 1
    return text, torch.stack((digest.double(), tensor.double().mean()))


def _spell_all(
    reads: DeviceReads, value: object, receive: Callable[[list[tuple[str, str]]], None]
) -> None:
    """Give `receive` the path and the text of each leaf."""
    texts: list[tuple[str, str]] = []
    numbers: dict[int, Tensor] = {}
    for path, leaf in _leaves(value):
        text, pair = nesting.tried(_measure, leaf) or (nesting.type_name(leaf), None)
        if pair is not None:
            numbers[len(texts)] = pair
        texts.append((path, text))
    missing = set(numbers)

    def collect(index: int) -> Callable[[Any], None]:
        def fill(found: list[float]) -> None:
            path, text = texts[index]
            texts[index] = path, f"{text} with mean {found[1]:.5g} #{int(found[0]):x}"
            missing.discard(index)
            if not missing:
                receive(texts)

        return fill

    for index, pair in numbers.items():
        reads.read(pair, collect(index))
    if not numbers:
        receive(texts)


def _masked(name: str, leaves: list[tuple[str, str]]) -> dict[str, str]:
    """Return the texts by path. Digests are made from these, since a CRC can be undone."""
    texts: dict[str, str] = {}
    alike: dict[str, list[str]] = {}
    before = ""
    for path, text in leaves:
        # In a command line, or in a pair, the name is the leaf before.
        is_named = path.endswith("[1]") or _OPTION.fullmatch(before)
        label = f"[{before}]" if is_named and len(before) < _LONGEST_TEXT else ""
        is_secret, before = secrets.is_secret_value(name + path + label, text), text
        text = secrets.mask_comparably(_MEAN.sub("", text) if is_secret else text, is_secret)
        path = secrets.mask_comparably(path)
        if path in texts:  # keys that are spelled alike, in an order that does not count
            alike.setdefault(path, [texts[path]]).append(text)
        texts[path] = text
    for path, several in alike.items():
        texts[path] = ", ".join(sorted(_MEAN.sub("", text) for text in several))
    return texts


class AssertedValues:
    def __init__(self, reads: DeviceReads, on_change: Callable[[bool], None]) -> None:
        self._reads, self._on_change = reads, on_change
        self._kept: dict[str, History[AssertedValue]] = {}
        self._counts: dict[str, int] = {}
        self.is_full = False  # set once the script has been told

    @property
    def all(self) -> tuple[AssertedValue, ...]:
        return tuple(claim for kept in list(self._kept.values()) for claim in kept.items)

    def add(self, name: str, value: object, step: int) -> bool:
        """Record a value. Return False if there is no room for another name."""
        site = dataclasses.replace(here := callsites.here(), frames=here.frames[:1])
        # By line too, so that a call on some ranks only cannot shift the others.
        line = "".join(f" {os.path.basename(f.file)}:{f.line}" for f in site.frames)
        shown = secrets.mask(name)[:_LONGEST_TEXT]
        key = shown + line
        if key not in self._counts and len(self._counts) >= _MOST_KEYS:
            return False
        number = self._counts[key] = self._counts.get(key, 0) + 1
        blank = AssertedValue(key, shown, number, step, 0, 0, site=site)
        _spell_all(self._reads, value, lambda leaves: self._keep(blank, _masked(name, leaves)))
        return True

    def _keep(self, blank: AssertedValue, texts: dict[str, str]) -> None:
        kept = self._kept.setdefault(blank.key, History(recent=4, older=4))
        digest = 0
        for path in sorted(texts):
            digest = _digest(f"{path}\t{_MEAN.sub('', texts[path])}\n", digest)
        earlier = kept.items[-1] if kept.numbered else None
        text = _brief(texts[""]) if "" in texts else f"{len(texts)} values #{digest:x}"
        paths = filter(None, list(texts)[:400])
        lines = (f"{_brief(path, _END_OF_PATH)}\t{_brief(texts[path])}\n" for path in paths)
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
