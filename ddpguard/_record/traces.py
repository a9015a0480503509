"""Reads what `faulthandler` wrote from inside a signal handler."""

from __future__ import annotations

import contextlib
import os
import re
import signal

from ddpguard._model.facts import CallSite
from ddpguard._record import frames

# Asks a process for its stacks. Few programs use the higher real-time signals.
DUMP_SIGNAL = getattr(signal, "SIGRTMAX", 64) - 3

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_SIGNALS = {
    "segmentation fault": "SIGSEGV",
    "aborted": "SIGABRT",
    "bus error": "SIGBUS",
    "floating point exception": "SIGFPE",
    "floating-point exception": "SIGFPE",
    "illegal instruction": "SIGILL",
}


def written_at(path: str) -> float | None:
    """Return the wall-clock time of the last write, or None if the trace is empty."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_mtime if status.st_size else None
    return None


def read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read(1 << 20)
    return ""


def fatal_signal(trace: str) -> str:
    match = re.match(r"Fatal Python error: (.*)", trace)
    return _SIGNALS.get(match[1].lower(), "SIGABRT") if match else ""


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(min(int(match[0][2:], 16), 0x10FFFF)), text)


def site(trace: str, with_source: bool = True) -> CallSite | None:
    """Return the stack of the thread that crashed, or else of the main thread, which is last."""
    threads = re.split(r"^(?=Thread 0x|Current thread 0x)", trace, flags=re.MULTILINE)
    crashed = [text for text in threads if text.startswith("Current thread")]
    chosen = crashed[0] if crashed and fatal_signal(trace) else threads[-1]
    raw = [(_unescape(file), int(line), name) for file, line, name in _FRAME.findall(chosen)]
    return frames.to_site(raw, with_source) if raw else None
