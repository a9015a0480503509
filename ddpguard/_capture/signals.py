"""Has `faulthandler` write stacks on a crash, on SIGTERM and on request. It needs no GIL."""

from __future__ import annotations

import faulthandler
import os
import signal

from ddpguard._record import layout, traces
from ddpguard._record.writer import create_private

_files: dict[str, int] = {}


def _point(suffix: str, path: str) -> int | None:
    """The descriptor if it is new. Later it is redirected: to register again, or to unregister,
    would undo a handler that the script has installed meanwhile.
    """
    file = create_private(path)
    if suffix not in _files:
        _files[suffix] = file
        return file
    os.dup2(file, _files[suffix], inheritable=False)
    os.close(file)
    return None


def dump_into(stem: str) -> None:
    file = _point(layout.DUMP_SUFFIX, stem + layout.DUMP_SUFFIX)
    if file is not None and signal.getsignal(traces.DUMP_SIGNAL) == signal.SIG_DFL:
        faulthandler.register(traces.DUMP_SIGNAL, file, all_threads=True)


def can_dump() -> bool:
    return signal.getsignal(traces.DUMP_SIGNAL) == signal.SIG_DFL


def trace_into(stem: str) -> None:
    dump_into(stem)
    file = _point(layout.CRASH_SUFFIX, stem + layout.CRASH_SUFFIX)
    if file is not None and not faulthandler.is_enabled():
        faulthandler.enable(file)
    file = _point(layout.TERM_SUFFIX, stem + layout.TERM_SUFFIX)
    # Chaining to a handler of the script's would change which system calls it interrupts.
    if file is not None and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.register(signal.SIGTERM, file, all_threads=False, chain=True)


def forget_parent() -> None:
    for suffix in _files:
        _point(suffix, os.devnull)
