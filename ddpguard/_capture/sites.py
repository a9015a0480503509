"""Gives each call chain a number, so that a call's record stays small and quick to write."""

from __future__ import annotations

import dataclasses
import sys
from types import FrameType
from typing import Any

from ddpguard._capture import torch_access
from ddpguard._record import frames
from ddpguard._record.facts import Note, Site
from ddpguard._record.writer import RecordWriter

_MOST_CHAINS = 4096
_SHARE_OF_NOTES = 0.6  # channels and models need the rest


def here() -> Site:
    return frames.to_site(frames.walk(sys._getframe(1)))


def _modules(frame: FrameType | None) -> list[tuple[int, Any]]:
    """The modules whose forward is running, innermost first, each with its frame's depth."""
    found, depth = [], 0
    while frame is not None:
        if frame.f_code.co_name == torch_access.MODULE_CALL and "self" in frame.f_locals:
            found.append((depth, frame.f_locals["self"]))
        frame, depth = frame.f_back, depth + 1
    return found


def _module_name(modules: list[Any]) -> str:
    inner = modules[0]
    wrapper = torch_access.torch().nn.parallel.DistributedDataParallel
    if isinstance(inner, wrapper):
        return ""
    for outer in reversed(modules):
        root = outer.module if isinstance(outer, wrapper) else outer
        for name, module in root.named_modules():
            if module is inner:
                return f"{name} ({type(inner).__name__})" if name else type(inner).__name__
    return ""


class Sites:
    def __init__(self, writer: RecordWriter) -> None:
        self._writer = writer
        self._chains: dict[tuple[int, ...], tuple[int, int]] = {}  # number, depth of a module
        self._variants: dict[tuple[int, int], int] = {}
        self._numbers: dict[Site, int] = {}
        self._codes: dict[int, Any] = {}  # kept alive, since chains name them by address
        self._count = 0

    def number(self, start: FrameType | None, label: str = "") -> int:
        """0 once the record has no room for more. `label` stands in for a module's name."""
        steps = []
        frame = start
        while frame is not None:
            steps.append(id(frame.f_code) + (frame.f_lasti << 48))
            frame = frame.f_back
        key = tuple(steps)
        number, depth = self._chains.get(key) or self._add_chain(key, start)
        if label and number:
            variant = (number, hash(label))
            return self._variants.get(variant) or self._add_variant(variant, label)
        if depth < 0:
            return number
        # One chain serves every layer of a stack of like modules.
        module_frame: Any = start
        for _ in range(depth):
            module_frame = module_frame.f_back
        variant = (number, id(module_frame.f_locals["self"]))
        return self._variants.get(variant) or self._add_variant(variant, start)

    def _add_chain(self, key: tuple[int, ...], start: FrameType | None) -> tuple[int, int]:
        if len(self._chains) >= _MOST_CHAINS:
            return 0, -1
        site = frames.to_site(frames.walk(start))
        number = self._numbers[site] = self._numbers.get(site) or self._note(Note(site=site))
        modules = _modules(start) if number else []
        self._chains[key] = number, modules[0][0] if modules else -1
        while start is not None:
            self._codes[id(start.f_code)] = start.f_code
            start = start.f_back
        return self._chains[key]

    def _add_variant(self, variant: tuple[int, int], source: FrameType | str | None) -> int:
        number = variant[0]
        if len(self._variants) >= 4 * _MOST_CHAINS:
            return number
        if not isinstance(source, str):
            source = _module_name([module for _, module in _modules(source)])
        named = self._note(Note(base=number, site=Site(module=source[:160]))) if source else 0
        self._variants[variant] = named or number
        return named or number

    def _note(self, note: Note) -> int:
        self._count += 1
        number = self._count
        return (
            number
            if self._writer.note(dataclasses.replace(note, id=number), _SHARE_OF_NOTES)
            else 0
        )
