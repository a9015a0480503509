"""The words of a text: one pass that spares a search for each of a hundred messages."""

from __future__ import annotations

import string

_SLICE, _LONGEST_WORD = 1 << 14, 64
_DIGITS = string.digits.encode()
_CLAUSE_ENDS = bytes.maketrans(b":\r", b"\n\n")
_LETTERS_ONLY = bytes(byte if chr(byte) in string.ascii_letters else 32 for byte in range(256))


def words(text: str) -> list[bytes]:
    return text.encode("ascii", "replace").translate(_LETTERS_ONLY, _DIGITS).split()


def present(wanted: frozenset[bytes], text: str) -> frozenset[bytes]:
    # Without its numbers, a training log repeats a handful of clauses.
    clauses = set(text.encode("ascii", "replace").translate(_CLAUSE_ENDS, _DIGITS).split(b"\n"))
    letters = b" ".join(clauses).translate(_LETTERS_ONLY)
    # Slices keep the words in the CPU's cache. Half a word costs at worst a needless search.
    starts = range(0, len(letters), _SLICE)
    slices = (letters[start : start + _SLICE + _LONGEST_WORD].split() for start in starts)
    return frozenset().union(*map(wanted.intersection, slices))
