"""Records the wait for DDP's gradients, and notices a backward pass that leaves some out.

The reducer waits in a callback at the end of the backward pass. The guard queues its own callback
ahead of that one, and reads from the reducer's timings which parameters have become ready.
"""

from __future__ import annotations

import operator
import sys
from threading import get_ident
from types import FrameType
from typing import Any, Tuple

from ddpguard._capture import collectives, completion, ddp, sites, torch_access
from ddpguard._capture.failsafe import CALLS
from ddpguard._capture.guard import guard
from ddpguard._capture.recorder import Recorder, Ticket
from ddpguard._capture.torch_access import autograd, gradient_version
from ddpguard._record import facts, layout, view
from ddpguard._record.view import IN_BACKWARD

_MOST_NAMES = 40
INTENT = layout.BACKWARD_AT // 8

Armed = Tuple[ddp.Replica, object]  # with the version of its first gradient before the pass

running: list[Pass] = []  # reentrant checkpoints nest them


class Pass:
    """One in which some DDP wrapper expects gradients."""

    __slots__ = (
        "armed",
        "calls_before",
        "frame",
        "hooks",
        "is_outermost",
        "is_queued",
        "recorder",
        "site",
        "thread",
        "tickets",
    )

    def __init__(self, recorder: Recorder, armed: list[Armed], frame: FrameType) -> None:
        self.frame: FrameType | None = frame  # of the wrapper of `backward`
        self.recorder, self.armed = recorder, armed
        self.thread, self.is_outermost = get_ident(), not running
        self.site = self.calls_before = 0
        self.tickets: tuple[Ticket, ...] = ()
        self.hooks: list[Any] = []
        self.is_queued = False

    def open(self, roots: Any) -> None:
        recorder = self.recorder
        self.site = running[0].site if running else recorder.site(self.frame)
        self.calls_before = recorder.count
        self.hooks = autograd.hook_roots(roots, self._queue)
        stream = None if running else self.armed[0][0].stream
        if stream is not None:
            recorder.flags |= IN_BACKWARD
            recorder.words[INTENT] = self.site << 32 | stream.number
        running.append(self)

    @property
    def is_waiting(self) -> bool:
        """On a GPU the pass runs, and waits, in the engine's thread."""
        latest = self.recorder.latest
        is_ours = latest is not None and latest.index > self.calls_before
        return latest is not None and is_ours and latest.state == view.BLOCKED

    def _queue(self, _: Any) -> None:
        try:
            if not self.is_queued:  # each root has the hook
                self.is_queued = True
                autograd.queue_callback(self._before_waiting)
        except Exception as error:
            CALLS.fail(error)

    def _before_waiting(self) -> None:
        try:
            if CALLS.is_on:
                self._note_reductions()
        except Exception as error:
            CALLS.fail(error)

    def _note_reductions(self) -> None:
        """Record the reductions in order, up to the first that may or may not be complete."""
        for replica, version in self.armed:
            reducer = _reducer(replica)
            if reducer is None:
                continue
            times = reducer.get_backward_stats()
            if not any(map(operator.eq, times, replica.ready_times)):
                self._reduced(replica, times)
            elif _was_reached(replica, times, version):
                return

    def _reduced(self, replica: ddp.Replica, times: list[int]) -> None:
        recorder = self.recorder
        replica.ready_times, replica.armed = times, False
        replica.reductions += 1
        ddp.refresh_flags(recorder)
        if guard.status.unused is not None:
            guard.status.unused = None
            guard.post_status()
        ticket, frame = recorder.latest, self.frame or sys._getframe()
        if not replica.python_hook:
            ticket = replica.begin(replica.gradients, frame, self.site, self.thread)
        elif ticket and ticket.index > self.calls_before and ticket.state == view.EXPECTED:
            collectives.begin_wait([ticket], frame)  # the hook made the calls, and they were seen
        else:
            ticket = None
        if ticket is not None:
            self.tickets += (ticket,)
        recorder.words[INTENT] = 0

    def close(self) -> None:
        """Also after an exception."""
        running.remove(self)
        self.frame = None  # it holds this object, and the loss with it
        for hook in self.hooks:
            hook.remove()
        if self.is_outermost:
            self.recorder.flags &= ~IN_BACKWARD
            self.recorder.words[INTENT] = 0

    def end(self) -> None:
        self.close()
        for replica, version in self.armed:
            if replica.armed:
                self._judge_unfinished(replica, version)
        for ticket in self.tickets:
            completion.settle([ticket])

    def _judge_unfinished(self, replica: ddp.Replica, version: object) -> None:
        reducer = _reducer(replica)
        if reducer is None:
            return
        times = reducer.get_backward_stats()
        same = list(map(operator.eq, times, replica.ready_times))
        if not _was_reached(replica, times, version) or (not self.is_outermost and any(same)):
            return
        # Two timings can be equal by chance, so the reducer has the last word.
        if not any(same) or not torch_access.reduction_is_unfinished(replica.ddp()):
            self._reduced(replica, times)
        else:
            _note_unused(replica, [name for name, stale in zip(replica.names, same) if stale])


def _reducer(replica: ddp.Replica) -> Any:
    wrapper = replica.ddp()
    return wrapper.reducer if replica.armed and wrapper is not None else None


def _was_reached(replica: ddp.Replica, times: list[int], version: object) -> bool:
    return times != replica.ready_times or version != gradient_version(replica.first_parameter())


def _note_unused(replica: ddp.Replica, names: list[str]) -> None:
    step, find_unused = (
        replica.recorder.step,
        getattr(replica.ddp(), "find_unused_parameters", False),
    )
    guard.status.unused = facts.Unused(
        tuple(names[:_MOST_NAMES]), len(names), step, sites.here(), find_unused
    )
    guard.post_status()
