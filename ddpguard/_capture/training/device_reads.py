"""Brings numbers from a device to the host without ever waiting for the device."""

from __future__ import annotations

import collections
import copy
import threading
import time
from typing import Any, Callable

from ddpguard._capture import torch_compat
from ddpguard._capture.core.failsafe import Check
from ddpguard._capture.torch_types import Tensor

_MOST_PENDING = 4096


class DeviceReads:
    def __init__(self) -> None:
        self._pending: collections.deque[tuple[int, Any, Callable[[], None]]] = collections.deque()
        self._polling = threading.RLock()
        self._check: Check | None = None
        self._may_drop = True

    def under(self, check: Check, may_drop: bool = True) -> DeviceReads:
        """Return a view of the same queue, on which a late callback's fault turns off `check`.

        Unless `may_drop`, so does a full queue.
        """
        view = copy.copy(self)
        view._check, view._may_drop = check, may_drop
        return view

    def read(self, tensor: Tensor, receive: Callable[[Any], None]) -> None:
        """Give `receive` the `tolist()`: at once from the CPU, else later and in any thread."""
        if not tensor.is_cuda:
            receive(tensor.tolist())
            return
        copy = tensor.to("cpu", non_blocking=True)
        self.when_reached(tensor.device.index, lambda: receive(copy.tolist()))

    def when_reached(self, device: int, act: Callable[[], None]) -> None:
        """Call `act` once the device has done all that its current stream holds now."""
        if len(self._pending) < _MOST_PENDING:
            event = torch_compat.record_event(device)
            self._pending.append((device, event, self._check(act) if self._check else act))
        elif not self._may_drop:
            raise OverflowError(f"over {_MOST_PENDING} readings are waiting for the GPU")

    def poll(self) -> None:
        with self._polling:
            while self._pending:
                device, event, act = self._pending[0]
                torch_compat.prepare_polling(device)
                try:
                    if not event.query():
                        return
                    self._pending.popleft()
                    act()
                except RuntimeError:  # the device has failed, and the script is about to hear of it
                    self._pending.clear()

    def drain(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        self.poll()
        while self._pending and time.monotonic() < deadline:
            time.sleep(0.005)
            self.poll()
