"""Lets adapters name a call in their framework's terms, by the functions on its stack."""

from __future__ import annotations

import re
from types import FrameType
from typing import Callable, Optional, Sequence

from ddpguard._model import facts
from ddpguard._record import frames

Describe = Callable[[FrameType], Optional[facts.FrameworkLabel]]

_describers: list[tuple[re.Pattern[str], Describe]] = []
_over_callers: set[Describe] = set()
_dispatchers: list[re.Pattern[str]] = []


def name_calls(function: str, describe: Describe, over_callers: bool = False) -> None:
    """Have `describe` name the calls made under `function`, a pattern for the end of `path:name`.

    Of several on one stack the outermost counts, unless one is named `over_callers`.
    """
    _describers.append((re.compile(f"(?:{function})$"), describe))
    _over_callers.update([describe] if over_callers else [])


def always(name: str, fix: str = "", size_fix: str = "") -> Describe:
    label = facts.FrameworkLabel(name, fix, size_fix)
    return lambda _: label


def name_hooks(dispatcher: str) -> None:
    """Take each function that `dispatcher`, a pattern as above, calls for a framework's hook."""
    _dispatchers.append(re.compile(f"(?:{dispatcher})$"))


def find_describer(stack: Sequence[frames.RawFrame]) -> tuple[int, Describe | None]:
    """Return the depth and the describer of a named function below the user's innermost line."""
    found: tuple[int, Describe | None] = (-1, None)
    for depth, (file, _, function) in enumerate(stack):
        matches = [
            describe for pattern, describe in _describers if pattern.search(f"{file}:{function}")
        ]
        if matches:
            found = depth, matches[0]
        if found[1] in _over_callers or frames.owner(file) == frames.USER:
            break
    return found


def label_of(describe: Describe, frame: FrameType) -> facts.FrameworkLabel | None:
    try:
        return describe(frame)
    except Exception:  # another release of the framework; the call then has its plain name
        return None


def running_hook(stack: Sequence[frames.RawFrame]) -> str:
    outside = [frame for frame in stack if frames.owner(frame[0]) != frames.OWN]
    callee = ""
    for file, _, function in outside:
        if any(pattern.search(f"{file}:{function}") for pattern in _dispatchers):
            return callee
        callee = callee if function.startswith(("wrap", "decorate", "_")) else function
    return ""
