"""Brings numbers from a device to the host without ever waiting for the device."""

from __future__ import annotations

import collections
import contextlib
import copy
import threading
import time
from typing import Any, Callable

from ddpguard._capture import torch_compat
from ddpguard._capture.core import accelerator
from ddpguard._capture.core.failsafe import Check
from ddpguard._capture.core.state import guard
from ddpguard._capture.torch_types import Tensor

_MOST_PENDING = 4096


class _PinnedBuffers:
    """Keeps pinned memory for good. To free it records an event, which may land in a graph."""

    def __init__(self) -> None:
        self._spare: dict[tuple[object, int], list[Tensor]] = collections.defaultdict(list)

    def take(self, like: Tensor) -> Tensor:
        size, torch = max(64, 1 << (like.numel() - 1).bit_length()), torch_compat.torch()
        with contextlib.suppress(IndexError):
            return self._spare[like.dtype, size].pop()
        with torch.inference_mode(False):  # or it could not be written outside that mode
            made: Tensor = torch.empty(size, dtype=like.dtype, device="cpu", pin_memory=True)
        return made

    def give_back(self, buffer: Tensor) -> None:
        self._spare[buffer.dtype, buffer.numel()].append(buffer)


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
        if len(self._pending) >= _MOST_PENDING:
            if self._may_drop:
                return
            raise OverflowError(f"over {_MOST_PENDING} readings are waiting for the GPU")
        buffers = guard.process.part(_PinnedBuffers)
        buffer = buffers.take(tensor)
        on_host = buffer[: tensor.numel()].view(tensor.shape).copy_(tensor, non_blocking=True)

        def deliver() -> None:
            values = on_host.tolist()
            buffers.give_back(buffer)
            receive(values)

        self.when_reached(tensor.device.index, deliver)

    def when_reached(self, device: int, act: Callable[[], None]) -> None:
        """Call `act` once the device has done all that its current stream holds now."""
        if len(self._pending) < _MOST_PENDING:
            event = accelerator.record_event(accelerator.cuda(), device)
            self._pending.append((device, event, self._check(act) if self._check else act))

    def poll(self) -> None:
        with self._polling:
            while self._pending:
                device, event, act = self._pending[0]
                # `act` may query events too, as `elapsed_time` does.
                with accelerator.querying(accelerator.cuda(), device) as may_query:
                    if not may_query or not accelerator.cuda().has_passed(event):
                        return
                    self._pending.popleft()
                    act()

    def drain(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        self.poll()
        while self._pending and time.monotonic() < deadline:
            time.sleep(0.005)
            self.poll()
