"""Asks Flight Recorder whether sends that no stream awaits yet are still running.

A small send ends without its receiver, and a large one holds up every later call of its
communicator. No event of the guard's can tell the two apart, since they run in NCCL's own stream.
"""

from __future__ import annotations

import collections
import time
from typing import Sequence

from ddpguard._capture import torch_compat
from ddpguard._capture.core import accelerator
from ddpguard._capture.core.failsafe import Check
from ddpguard._capture.core.recorder import CallHandle
from ddpguard._capture.core.streams import Streams
from ddpguard._model import view
from ddpguard._record.layout import BEGUN_OFFSET, HOLDS_OFFSET, RUNNING_OFFSET

_MOST_KEPT, _STILL_AFTER = 64, 0.3
_UNFINISHED = (view.OPEN, view.EXPECTED, view.QUEUED)

_ASKING = Check("the look at Flight Recorder's unfinished sends")


class AsyncSends:
    def __init__(self) -> None:
        # An entry of Flight Recorder's belongs to the call during which it was made.
        self._sends: collections.deque[tuple[Sequence[CallHandle], int, int]] = collections.deque(
            maxlen=_MOST_KEPT
        )
        self._running: list[CallHandle] = []

    def add(self, handles: Sequence[CallHandle], issued_at: int) -> None:
        """Keep a message or batch that was issued from `issued_at`, in nanoseconds, until now."""
        self._sends.append((handles, issued_at, time.time_ns()))

    def poll(self, streams: Streams, host_waits: bool) -> None:
        """Mark those that are running, but only while the GPU is holding something up."""
        is_still = time.monotonic() - streams.progress_at >= _STILL_AFTER
        is_due = (
            self._sends and is_still and (host_waits or any(s.is_pending for s in streams.all()))
        )
        running = (self._find_running(streams) or []) if is_due else []
        for handle in {*self._running, *running}:
            handle.set_on_gpu(RUNNING_OFFSET, handle in running)
        if set(self._running) - set(running):
            streams.progress_at = time.monotonic()
        self._running = running

    @_ASKING
    def _find_running(self, streams: Streams) -> list[CallHandle]:
        unseen = [send for send in self._sends.copy() if _is_unseen(send[0][0])]
        if not unseen:
            return []
        with accelerator.querying(streams.gpu, unseen[0][0][0].device) as may_query:
            entries = torch_compat.active_nccl_entries() if may_query else []
        made_at = [entry["time_created_ns"] for entry in entries]
        return [
            handle
            for handles, start, end in unseen
            if any(start <= moment <= end for moment in made_at)
            for handle in handles
        ]


def _is_unseen(handle: CallHandle) -> bool:
    """Return whether it has begun, and no event of the guard's shows if it is still running."""
    is_unfinished = handle.state in _UNFINISHED and handle.is_on_gpu(BEGUN_OFFSET)
    return is_unfinished and not handle.is_on_gpu(HOLDS_OFFSET)
