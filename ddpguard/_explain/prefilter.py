"""Tells which of many phrases a text holds, several times faster than a search for each."""

from __future__ import annotations

import string
import sys
from typing import Iterable

_IGNORED = (string.whitespace + string.digits).encode()
_IGNORED_IN_LINE = _IGNORED.translate(None, b"\r\n")
_LOWER_CASE = string.ascii_lowercase.encode()
_SAMPLE = 1 << 14
_PIECE = 8  # bytes in the integers that the text is read as


def _squeeze(text: str) -> bytes:
    return text.encode("ascii", "ignore").translate(None, _IGNORED)


def _squeeze_distinct_lines(text: str) -> bytes:
    """Squeeze each distinct line once. Without its numbers, a log repeats a handful of lines."""
    lines = text.encode("ascii", "ignore").translate(None, _IGNORED_IN_LINE).splitlines()
    return b"".join(set(lines))


def _outline(text: bytes) -> bytes | None:
    """Return the capitals and punctuation, where they are few enough to be quick to search."""
    is_prose = len(text[:_SAMPLE].translate(None, _LOWER_CASE)) < _SAMPLE // 8
    return text.translate(None, _LOWER_CASE) if is_prose else None


def _tilings(phrase: bytes) -> list[frozenset[int]]:
    """Return sets of pieces. Wherever the phrase lies in a text, one set is wholly aligned."""
    return [
        frozenset(
            int.from_bytes(phrase[start : start + _PIECE], sys.byteorder)
            for start in range(shift, len(phrase) - _PIECE + 1, _PIECE)
        )
        for shift in range(_PIECE)
    ]


class Prefilter:
    """Finds which phrases a text may hold, ignoring white space and digits. It never misses one."""

    def __init__(self, phrases: Iterable[str]) -> None:
        squeezed = {phrase: _squeeze(phrase) for phrase in phrases}
        self._phrases = [
            (phrase, bare, bare.translate(None, _LOWER_CASE), _tilings(bare))
            for phrase, bare in squeezed.items()
        ]
        self._marks = {mark for _, _, marks, _ in self._phrases for mark in marks}
        self._pieces = frozenset(
            piece for *_, tilings in self._phrases for tiling in tilings for piece in tiling
        )

    def find(self, text: str, across_lines: bool = True) -> set[str]:
        bare_text = _squeeze(text) if across_lines else _squeeze_distinct_lines(text)
        aligned = memoryview(bare_text)[: len(bare_text) // _PIECE * _PIECE]
        pieces = self._pieces.intersection(aligned.cast("Q"))
        # A short phrase has an empty tiling, but its capitals and punctuation may rule it out.
        absent = {mark for mark in self._marks if mark not in bare_text}
        outline = _outline(bare_text)
        return {
            phrase
            for phrase, bare, marks, tilings in self._phrases
            if any(map(pieces.issuperset, tilings))
            and absent.isdisjoint(marks)
            and (outline is None or marks in outline)
            and bare in bare_text
        }
