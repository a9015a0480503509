"""Starts an attempt's monitor. A lock on a file makes sure that there is only one."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import subprocess
import sys
import time

from ddpguard._record import folders, supervision
from ddpguard._record.writer import create_private

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# It forks at once, to be no child of the rank's: scripts wait for, and kill, their children.
_PROGRAM = (
    "import os, sys; os.fork() and os._exit(0); sys.path.append(sys.argv[1]);"
    "from ddpguard._monitor.main import main; main(sys.argv[2])"
)
_MOST_STARTS, _REVIVE_EVERY, _IDLY_REVIVE_EVERY = 3, 2.0, 10.0


def lock_path(attempt: str) -> str:
    """On this host's own disk, since locks on a shared file system are not to be relied on."""
    name = hashlib.sha256(os.fsencode(attempt)).hexdigest()[:24]
    return os.path.join(folders.local_folder("monitors"), name)


class Sidecar:
    def __init__(self, attempt: str) -> None:
        self._attempt = attempt
        self._launcher: subprocess.Popen[bytes] | None = None
        self._starts = 0
        self._checked_at = 0.0

    def _take_lock(self) -> int | None:
        file = create_private(lock_path(self._attempt))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(file)
            return None
        return file

    def is_running(self) -> bool:
        file = self._take_lock()
        if file is not None:
            os.close(file)
        return file is None

    def ensure_running(self) -> None:
        self._checked_at = time.monotonic()
        file = self._take_lock() if self._starts < _MOST_STARTS else None
        if file is None:
            return
        self._starts += 1
        supervisor = supervision.current()
        python = supervisor.python if supervisor else sys.executable
        environ = {
            name: value for name, value in os.environ.items() if name != supervision.VARIABLE
        }
        environ["PYTHONPATH"] = os.pathsep.join(
            map(os.path.abspath, filter(None, environ.get("PYTHONPATH", "").split(os.pathsep)))
        )
        try:
            self._launcher = subprocess.Popen(
                [python, "-c", _PROGRAM, _PACKAGE_PARENT, self._attempt],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=environ,
                pass_fds=[file],
                start_new_session=True,
            )
        finally:
            os.close(file)

    def revive(self, is_needed: bool = True) -> None:
        """Cheap enough to call often."""
        if self._launcher is not None and self._launcher.poll() is not None:
            self._launcher = None
        pause = _REVIVE_EVERY if is_needed else _IDLY_REVIVE_EVERY
        if time.monotonic() - self._checked_at > pause and os.path.isdir(self._attempt):
            with contextlib.suppress(OSError, RuntimeError):
                self.ensure_running()
