"""The thread that talks to the store, so that a slow store never holds the monitor up."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass
from typing import Optional

from ddpguard._exchange.store import Store
from ddpguard._exchange.summary import Summary
from ddpguard._finding import Finding
from ddpguard._record import events

SHORTEST_PERIOD = 0.5
QUICK_PERIOD = 0.1  # while a rank is held, or a verdict is ripening
_PATIENCE = 5.0


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    torch: tuple[int, ...]
    generation: int = 0

    def connect(self) -> Store:
        return Store(self.host, self.port, self.torch, _PATIENCE)

    @property
    def lead_key(self) -> str:
        return f"/ddpguard/lead/{self.generation}"


@dataclass
class Message:
    """Pushed by the leader, at once."""

    event: Optional[events.Event] = None
    provisional: Optional[Finding] = None  # stands if the store dies before the verdict is ripe
    own: Optional[Summary] = None


def slot_key(job: str, slot: int | str) -> str:
    return f"/ddpguard/{job}/{slot}"


def period_for(hosts: int) -> float:
    """The store's load levels off as hosts are added, at the price of later verdicts."""
    return max(SHORTEST_PERIOD, hosts / 512)


class Link:
    """Subclasses implement `_turn`. They hold `_lock` only around their own state."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.job = ""
        self.period = SHORTEST_PERIOD
        self.is_quick = False
        self.problem = ""
        self.awake_since = self.started_at = time.monotonic()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def hurry(self) -> None:
        self._wake.set()

    def close(self, patience: float = 1.0) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(patience)

    @property
    def patience(self) -> float:
        """How long a host may be quiet before it counts as silent."""
        return 1.5 + 3 * self.period

    def _run(self) -> None:
        store = None
        while True:
            self._wake.clear()
            is_last = self._closing
            try:
                store = store or self.address.connect()
                self._turn(store)
                self.problem = ""
                if is_last:
                    self._tidy(store)
            except OSError as error:
                fate = "is gone" if isinstance(error, ConnectionError) else "does not answer"
                self.problem = f"the store at {self.address.host}:{self.address.port} {fate}"
                if store is not None:
                    store.close()
                store = None
            if is_last:
                break
            is_quick = self.is_quick and not self.problem
            self._wake.wait(
                self.period * QUICK_PERIOD / SHORTEST_PERIOD if is_quick else self.period
            )
        if store is not None:
            store.close()

    def _turn(self, store: Store) -> None:
        raise NotImplementedError

    def _tidy(self, store: Store) -> None:
        raise NotImplementedError
