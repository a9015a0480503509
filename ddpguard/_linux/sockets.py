"""Finds out who listens on a port of this host. It reads /proc, so nobody is disturbed."""

from __future__ import annotations

import contextlib
import glob
import os

_LISTENING = "0A"


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")


def listeners(port: int) -> set[str]:
    """Return the inodes of the sockets that listen on the port."""
    found = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as file:
            for fields in map(str.split, file):
                if fields[3] == _LISTENING and fields[1].endswith(f":{port:04X}"):
                    found.add(fields[9])
    return found


def describe_listener(port: int) -> str:
    targets = {f"socket:[{inode}]" for inode in listeners(port)}
    for link in glob.iglob("/proc/[0-9]*/fd/*") if targets else ():
        with contextlib.suppress(OSError):
            if os.readlink(link) in targets:
                pid = int(link.split("/")[2])
                with open(f"/proc/{pid}/cmdline", errors="replace") as file:
                    words = file.read().split("\0")
                # Arguments may hold secrets.
                scripts = [word for word in words[1:] if word.endswith(".py")]
                names = " ".join(map(os.path.basename, words[:1] + scripts[:1]))
                return f"{'this very ' if pid == os.getpid() else ''}process {pid} ({names})"
    return "a process of another user or container" if targets else "a process that has since ended"
