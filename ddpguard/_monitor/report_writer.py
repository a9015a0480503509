"""Writes a failed run's HTML page in a separate process.

That way its imports, its faults and a slow disk cannot delay the verdict or the stop.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time

from ddpguard._linux import own_processes
from ddpguard._outputs.log import Log
from ddpguard._record import folders, supervision

_JOB_GOES_ON_AFTER, _TIMEOUT = 5.0, 20


class ReportWriter:
    """Starts the process that writes the page. Use it from one thread; it never raises."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._failed_at: dict[str, float] = {}
        self._begun: set[str] = set()
        self._writer: subprocess.Popen[bytes] | None = None

    def note_error(self, attempt: str) -> None:
        """Start on the page early if the job outlives its error. Call it often; it never blocks."""
        now = time.monotonic()
        is_due = now - self._failed_at.setdefault(attempt, now) >= _JOB_GOES_ON_AFTER
        is_free = self._writer is None or self._writer.poll() is not None
        if attempt and is_due and is_free and attempt not in self._begun:
            self._begun.add(attempt)
            with contextlib.suppress(OSError):
                self._writer = _start(attempt, subprocess.DEVNULL)

    def finish(self, attempt: str, is_named: bool) -> None:
        """Write the page, blocking for up to 20 s, and print its path unless a verdict named it."""
        if self._writer is not None:
            _end(self._writer)
        page, problem = folders.page_of(os.path.dirname(attempt)), _write(attempt)
        if problem:
            self._log.message("note", f"the page {page} could not be written ({problem})")
        elif not is_named:
            self._log.page(page)


def _start(attempt: str, errors: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        own_processes.command(sys.executable, own_processes.WRITE_PAGE, attempt),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=errors,
        cwd="/",
        env=own_processes.marked(supervision.unsupervised_environ()),
    )


def _end(writer: subprocess.Popen[bytes]) -> None:
    writer.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the kernel
        writer.wait(1)


def _write(attempt: str) -> str:
    """Run the writer to its end, and return what went wrong, or an empty string."""
    try:
        writer = _start(attempt, subprocess.PIPE)
    except OSError as error:
        return str(error)
    try:
        said = writer.communicate(timeout=_TIMEOUT)[1].decode(errors="replace")
    except subprocess.TimeoutExpired:
        _end(writer)
        return f"it took more than {_TIMEOUT} s; try `ddpguard report --html FILE`"
    last_words = said.strip().rpartition("\n")[2] or f"its writer ended with {writer.returncode}"
    return last_words if writer.returncode else ""


def main(attempt: str) -> None:
    # It ends by itself, also if the process that waits for it is killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_TIMEOUT + 1)
    from ddpguard._report import saving

    saving.leave_page(attempt)
