"""Follows the calls of a backend that queues them, but has no streams, by polling their `Work`."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Sequence

from ddpguard._capture import torch_compat
from ddpguard._capture.core.recorder import CallHandle, ChannelCursor
from ddpguard._capture.torch_types import Work
from ddpguard._model import view

_MOST_PENDING = 4096


class Queues:
    """The awaited calls that have yet to complete. The heartbeat polls them."""

    def __init__(self) -> None:
        self.progress_at = 0.0
        self.is_used = False
        self._pending: dict[int, tuple[Sequence[CallHandle], Work]] = {}
        self._polling = threading.RLock()

    def follow(self, handles: Sequence[CallHandle], work: Work | None) -> None:
        self.is_used, work = True, _if_it_completes(handles[0].cursor, work)
        if len(self._pending) >= _MOST_PENDING:
            self.poll()
        is_followed = work is not None and len(self._pending) < _MOST_PENDING
        for handle in handles:
            handle.await_in(threading.get_ident(), view.QUEUED if is_followed else view.DONE)
        if work is not None and is_followed:
            self._pending[handles[0].index] = handles, work

    def poll(self) -> None:
        with self._polling:
            for index, (handles, work) in list(self._pending.items()):
                with contextlib.suppress(RuntimeError):  # the script is about to hear of it
                    if not work.is_completed():
                        continue
                del self._pending[index]
                self.progress_at = time.monotonic()
                for handle in handles:
                    if handle.state != view.FAILED:
                        handle.mark(view.DONE)


def keep_latest_work(cursor: ChannelCursor, work: Work) -> None:
    """Keep a queued backend's latest `Work`, and learn from the one before whether it reports."""
    _if_it_completes(cursor, None)
    cursor.last_work = work


def _if_it_completes(cursor: ChannelCursor, work: Work | None) -> Work | None:
    """Return the `Work` to poll, or None if the backend may never report that it has completed.

    One that implements only `wait` inherits an `is_completed` that is always false.
    """
    work = cursor.last_work if work is None else work
    if work is not None and not cursor.completes:
        with contextlib.suppress(RuntimeError):
            cursor.completes = torch_compat.has_own_completion(work) or work.is_completed()
    return work if cursor.completes else None
