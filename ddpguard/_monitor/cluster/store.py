"""Implements a small client of c10d's TCPStore.

torch's own client would cost the monitor an import of torch, and it waits without limit for a
store that is frozen. The tests check this one against the real server.
"""

from __future__ import annotations

import contextlib
import socket
import struct
from typing import Sequence

MOST_BYTES = 4 << 20
_SIZE, _NUMBER = struct.Struct("=Q"), struct.Struct("=q")
_GREETING = b"\0" + struct.pack("=I", 0x3C85F7CE)
# torch 2.2 put a greeting first, and 2.1 had dropped a request that came before DELETE.
_REQUESTS = {
    (2, 2): {"set": 1, "compare_set": 2, "add": 4, "wait": 6, "delete": 8},
    (2, 1): {"set": 0, "compare_set": 1, "add": 3, "wait": 5, "delete": 7},
    (0, 0): {"set": 0, "compare_set": 1, "add": 3, "wait": 5, "delete": 8},
}
_ABSENT = b"?"
_BATCH = 128  # small enough that neither side's buffer fills while the other is still writing


def _sized(data: bytes) -> bytes:
    return _SIZE.pack(len(data)) + data


class Store:
    """Holds one connection, for one thread. Methods block, and raise OSError after `timeout`."""

    def __init__(self, host: str, port: int, torch: tuple[int, ...], timeout: float) -> None:
        release = max(release for release in _REQUESTS if release <= torch)
        self._codes = {name: bytes([code]) for name, code in _REQUESTS[release].items()}
        self._timeout = timeout
        self._socket = socket.create_connection((host, port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")
        self.requests = 0
        if release >= (2, 2):
            self._socket.sendall(_GREETING)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # also wakes a thread that is in `wait`
        self._socket.close()

    def _request(self, name: str, key: str, rest: bytes = b"") -> bytes:
        self.requests += 1
        return self._codes[name] + _sized(key.encode()) + rest

    def _read(self, size: int) -> bytes:
        data = self._replies.read(size)
        if len(data) < size:
            raise ConnectionResetError("the store closed the connection")
        return data

    def set(self, key: str, value: bytes) -> None:
        self._socket.sendall(self._request("set", key, _sized(value)))

    def add(self, key: str, amount: int) -> int:
        self._socket.sendall(self._request("add", key, _NUMBER.pack(amount)))
        return int(_NUMBER.unpack(self._read(_NUMBER.size))[0])

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            self._socket.sendall(b"".join(self._request("delete", key) for key in batch))
            self._read(_NUMBER.size * len(batch))

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """Return the values, with None for an absent or oversized one. It never waits for a key."""
        values = []
        # A compare-and-set that cannot match returns the value; a plain get of no value is fatal.
        unchanged = _sized(_ABSENT) * 2
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            self._socket.sendall(
                b"".join(self._request("compare_set", key, unchanged) for key in batch)
            )
            values += [self._value() for _ in batch]
        return values

    def _value(self) -> bytes | None:
        (size,) = _SIZE.unpack(self._read(_SIZE.size))
        if size <= MOST_BYTES:
            value = self._read(size)
            return None if value == _ABSENT else value
        while size:
            size -= len(self._read(min(size, 1 << 16)))
        return None

    def wait(self, key: str) -> None:
        """Block without limit until the key is set. The wait costs the store nothing."""
        self.requests += 1
        self._socket.sendall(self._codes["wait"] + _SIZE.pack(1) + _sized(key.encode()))
        self._socket.settimeout(None)
        self._read(1)
        self._socket.settimeout(self._timeout)
