"""What the records cannot say: stacks of workers and of starting ranks, the store, /dev/shm."""

from __future__ import annotations

import contextlib
import os
import socket
import threading

from ddpguard._linux import sockets
from ddpguard._model import facts, view
from ddpguard._monitor.rank_process import STALE_AFTER, Dumps
from ddpguard._record import stack_files

_CONNECT_PATIENCE, _STORE_EVERY = 3.0, 5.0


def _is_own_address(address: str, channel_group: int) -> bool:
    with contextlib.suppress(OSError), socket.socket(channel_group) as probe:
        probe.bind((address, 0))
        return True
    return False


class HostProbes:
    def __init__(self) -> None:
        self._dumps: dict[facts.Process, Dumps] = {}
        self._store: tuple[str, bool] = ("", False)
        self._store_check: threading.Thread | None = None
        self._store_checked_at = 0.0

    def add_to(self, job: view.Job, now: float) -> None:
        """Call it only while some rank has been waiting: it costs too much for every look."""
        with contextlib.suppress(OSError):
            self._add_probes(job, now)
        in_setup = [rank for rank in job.ranks if rank.status.phase == facts.SETUP]
        asked = in_setup[0].status.rendezvous if in_setup else None
        if asked and asked.method in ("env", "tcp") and asked.values.get("port", "").isdigit():
            self._check_store(asked.values.get("host", ""), int(asked.values["port"]), now)
            job.store_problem, job.store_is_local = self._store

    def _add_probes(self, job: view.Job, now: float) -> None:
        by_process = {rank.identity.process: rank for rank in job.ranks}
        ports = {rank.identity.environ.get("MASTER_PORT") for rank in job.ranks}
        for probe in stack_files.living():
            owner = by_process.get(probe.parent) if probe.parent else None
            if owner is not None:
                name = f"{probe.name} {probe.process.pid}"
                owner.workers.append(facts.Thread(name, self._site(probe, now)))
            elif probe.rank is not None and probe.port in ports:
                job.starting[probe.rank] = self._site(probe, now)

    def _site(self, probe: stack_files.PublishedStack, now: float) -> facts.CallSite:
        if now - probe.at < stack_files.PERIOD + STALE_AFTER:
            self._dumps.pop(probe.process, None)
            return probe.site
        dumps = self._dumps.setdefault(
            probe.process, Dumps(probe.process, stack_files.prefix(probe.process))
        )
        return dumps.site(probe.thread, now) or probe.site

    def _check_store(self, host: str, port: int, now: float) -> None:
        is_busy = self._store_check is not None and self._store_check.is_alive()
        if not is_busy and (self._store[1] or now - self._store_checked_at > _STORE_EVERY):
            self._store_checked_at = now
            self._store_check = threading.Thread(target=self._reach, args=(host, port), daemon=True)
            self._store_check.start()
            self._store_check.join(0.05)

    def _reach(self, host: str, port: int) -> None:
        """In a thread, since a name lookup can take any time. It tries only the job's own store."""
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError, OverflowError):
            self._store = ("unresolvable", False)
            return
        if any(
            _is_own_address(str(address[0]), channel_group)
            for channel_group, _, _, _, address in found
        ):
            self._store = ("" if sockets.listeners(port) else "refused", True)
            return
        try:
            socket.create_connection((host, port), _CONNECT_PATIENCE).close()
            self._store = ("", False)
        except OSError as error:
            self._store = ("refused" if isinstance(error, ConnectionError) else "silent", False)


def free_shared_memory() -> int | None:
    with contextlib.suppress(OSError):
        status = os.statvfs("/dev/shm")
        return status.f_bavail * status.f_frsize
    return None
