"""Keeps the guard's files from being taken for a standard stream that is closed."""

from __future__ import annotations

import contextlib
import os


def reserve_closed_streams() -> None:
    """Open /dev/null on each of the descriptors 0 to 2 that is closed.

    The next file to be opened would get that number, and with it all that is printed. A command
    that this process starts still finds them closed.
    """
    while (file := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(file)


def warn(message: str) -> None:
    """Write one line to standard error, past whatever the script has made of `sys.stderr`."""
    with contextlib.suppress(OSError):
        os.write(2, f"ddpguard: {message}\n".encode(errors="replace"))
