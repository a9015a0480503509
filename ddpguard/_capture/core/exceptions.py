"""Describes exceptions for the record."""

from __future__ import annotations

import sys
import time
from typing import Iterator

from ddpguard._model.errors import FindingError
from ddpguard._model.facts import Raised
from ddpguard._model.secrets import mask
from ddpguard._record import frames

_FROM_BACKEND = "_ddpguard_from_backend"
_LONGEST_MESSAGE, _LONGEST_MASKED = 1500, 1 << 16
CONTROL_FLOW = (StopIteration, StopAsyncIteration, GeneratorExit)


def mark_from_backend(error: BaseException) -> None:
    error.__dict__[_FROM_BACKEND] = True


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _is_effect(error: BaseException) -> bool:
    return _FROM_BACKEND in error.__dict__ or isinstance(error, FindingError)


def describe(error: BaseException) -> Raised:
    """Where clean-up code failed in turn, or turned the error into an exit, the first error."""
    for link in _chain(error):
        if isinstance(link, CONTROL_FLOW) and link is not error:
            break
        error = link
        if not isinstance(link, SystemExit) and not _is_effect(link):
            break
    return describe_alone(error)


def _shortened(message: str, longest: int) -> str:
    """Keeps both ends, since a DataLoader worker's error has its cause at the end."""
    if len(message) <= longest:
        return message
    return f"{message[: longest // 2]}\n...\n{message[-longest // 2 :]}"


def describe_alone(error: BaseException) -> Raised:
    try:
        message = str(error)
    except Exception:
        message = ""
    message = _shortened(mask(_shortened(message, _LONGEST_MASKED)), _LONGEST_MESSAGE)
    traceback = error.__traceback__
    callers = frames.walk(traceback.tb_frame.f_back) if traceback else iter(())
    site = frames.to_site([*frames.walk_traceback(traceback), *callers])
    kind = type(error).__name__
    return Raised(kind, message, site, time.monotonic(), any(map(_is_effect, _chain(error))))


def that_ended_the_script() -> BaseException | None:
    """Python keeps it in `sys.last_value`, where test runners and shells also leave theirs."""
    error: BaseException | None = getattr(sys, "last_value", None)
    traceback = getattr(sys, "last_traceback", None)
    if error is None or traceback is None or hasattr(sys, "ps1") or sys.flags.inspect:
        return None
    outermost = traceback.tb_frame
    is_top = outermost.f_back is None and outermost.f_globals.get("__name__") in (
        "__main__",
        "runpy",
    )
    return error if is_top else None
