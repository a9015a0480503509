"""What adapters may tell the guard. All detection stays with the rules."""

from __future__ import annotations

import re
from types import FrameType
from typing import Callable, Iterable, Optional, Sequence

from ddpguard._capture.core.state import guard
from ddpguard._model import facts
from ddpguard._model.secrets import mask
from ddpguard._record import frames

Describe = Callable[[FrameType], Optional[facts.FrameworkLabel]]

_MOST_ROSTERS, _MOST_NAMES = 6, 100

_roles: list[tuple[re.Pattern[str], Describe]] = []
_over_callers: set[Describe] = set()
_dispatchers: list[re.Pattern[str]] = []


def name_calls(function: str, describe: Describe, over_callers: bool = False) -> None:
    """`function` is a pattern for the end of `path:name`. Of several the outermost counts,
    unless one is named `over_callers`.
    """
    _roles.append((re.compile(f"(?:{function})$"), describe))
    _over_callers.update([describe] if over_callers else [])


def always(name: str, fix: str = "", size_fix: str = "") -> Describe:
    role = facts.FrameworkLabel(name, fix, size_fix)
    return lambda _: role


def name_hooks(dispatcher: str) -> None:
    """A function that `dispatcher`, a pattern as above, calls is a hook."""
    _dispatchers.append(re.compile(f"(?:{dispatcher})$"))


def find_role(stack: Sequence[frames.RawFrame]) -> tuple[int, Describe | None]:
    """Among the frames that the user's innermost line has called."""
    found: tuple[int, Describe | None] = (-1, None)
    for depth, (file, _, function) in enumerate(stack):
        matches = [describe for pattern, describe in _roles if pattern.search(f"{file}:{function}")]
        if matches:
            found = depth, matches[0]
        if found[1] in _over_callers or frames.owner(file) == frames.USER:
            break
    return found


def role_of(describe: Describe, frame: FrameType) -> facts.FrameworkLabel | None:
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


def set_progress(step: int, epoch: int) -> None:
    """`step` counts from 1."""
    recorder = guard.recorder
    if recorder is not None:
        recorder.adapter_counts = True
        recorder.epoch = min(max(-1, int(epoch)), 1 << 30)
        recorder.set_step(max(0, int(step)))


def set_epoch(epoch: object) -> None:
    """For a loop whose steps the guard counts by itself."""
    recorder = guard.recorder
    if recorder and not recorder.adapter_counts and isinstance(epoch, int) and 0 <= epoch < 1 << 30:
        recorder.epoch = epoch


def set_loop_end(end: facts.LoopEnd | None) -> None:
    if guard.status.loop_end != end:
        guard.status.loop_end = end
        guard.publish_status()


def set_names(topic: str, names: Iterable[object], fix: str, warns: bool = False) -> None:
    listed = tuple(sorted(mask(str(name))[:60] for name in names))[:_MOST_NAMES]
    rosters = guard.status.rosters
    latest = next((name_set for name_set in reversed(rosters) if name_set.topic == topic), None)
    if guard.recorder is not None and (latest is None or latest.names != listed):
        rosters.append(facts.NameSet(topic, listed, guard.recorder.step, fix, warns))
        del rosters[:-_MOST_ROSTERS]
        guard.publish_status()
