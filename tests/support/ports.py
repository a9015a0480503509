"""Ports for jobs, below those that any new connection may take before the job binds."""

import contextlib
import itertools
import os
import socket

_FIRST, _END, _PER_WORKER = 10_000, 29_000, 500  # also clear of torch's default, 29500


def _own_ports():
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    first = _FIRST + worker * _PER_WORKER % (_END - _FIRST)
    return (first + number % _PER_WORKER for number in itertools.count(os.getpid()))


_PORTS = _own_ports()


def free_port():
    for port in itertools.islice(_PORTS, _PER_WORKER):
        with socket.socket() as server, contextlib.suppress(OSError):
            server.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("all of this worker's ports are in use")
