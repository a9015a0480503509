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

from ddpguard._capture import torch_compat
from ddpguard._capture.comms import completion, ddp, process_group
from ddpguard._capture.core import callsites
from ddpguard._capture.core.failsafe import CALLS
from ddpguard._capture.core.recorder import CallHandle, Recorder
from ddpguard._capture.core.state import guard
from ddpguard._capture.torch_compat import autograd, gradient_version
from ddpguard._model import facts, view
from ddpguard._model.view import IN_BACKWARD
from ddpguard._record import layout

_MOST_NAMES = 40
INTENT = layout.BACKWARD_AT // 8

Expecting = Tuple[ddp.DdpState, object]  # with the version of its first gradient before the pass

running: list[Pass] = []  # reentrant checkpoints nest them


class Pass:
    """One in which some DDP wrapper expects gradients."""

    def __init__(
        self, recorder: Recorder, expects_backward: list[Expecting], frame: FrameType
    ) -> None:
        self.frame: FrameType | None = frame  # of the wrapper of `backward`
        self.recorder, self.expects_backward = recorder, expects_backward
        self.thread, self.is_outermost = get_ident(), not running
        self.site = self.calls_before = 0
        self.handles: tuple[CallHandle, ...] = ()
        self.hooks: list[Any] = []
        self.is_queued = False

    def open(self, roots: Any) -> None:
        recorder = self.recorder
        self.site = running[0].site if running else recorder.site(self.frame)
        self.calls_before = recorder.count
        self.hooks = autograd.hook_roots(roots, self._queue)
        stream = None if running else self.expects_backward[0][0].stream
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
        for ddp_state, version in self.expects_backward:
            reducer = _reducer(ddp_state)
            if reducer is None:
                continue
            times = reducer.get_backward_stats()
            if not any(map(operator.eq, times, ddp_state.ready_times)):
                self._reduced(ddp_state, times)
            elif _was_reached(ddp_state, times, version):
                return

    def _reduced(self, ddp_state: ddp.DdpState, times: list[int]) -> None:
        recorder = self.recorder
        ddp_state.ready_times, ddp_state.expects_backward = times, False
        ddp_state.reductions += 1
        ddp.refresh_flags(recorder)
        if guard.status.unused is not None:
            guard.status.unused = None
            guard.publish_status()
        handle, frame = recorder.latest, self.frame or sys._getframe()
        if not ddp_state.python_hook:
            handle = ddp_state.begin(ddp_state.gradients, frame, self.site, self.thread)
        elif handle and handle.index > self.calls_before and handle.state == view.EXPECTED:
            process_group.begin_wait([handle], frame)  # the hook made the calls, and they were seen
        else:
            handle = None
        if handle is not None:
            self.handles += (handle,)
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
        for ddp_state, version in self.expects_backward:
            if ddp_state.expects_backward:
                self._judge_unfinished(ddp_state, version)
        for handle in self.handles:
            completion.mark_returned([handle])

    def _judge_unfinished(self, ddp_state: ddp.DdpState, version: object) -> None:
        reducer = _reducer(ddp_state)
        if reducer is None:
            return
        times = reducer.get_backward_stats()
        same = list(map(operator.eq, times, ddp_state.ready_times))
        if not _was_reached(ddp_state, times, version) or (not self.is_outermost and any(same)):
            return
        # Two timings can be equal by chance, so the reducer has the last word.
        if not any(same) or not torch_compat.reduction_is_unfinished(ddp_state.ddp()):
            self._reduced(ddp_state, times)
        else:
            _note_unused(ddp_state, [name for name, stale in zip(ddp_state.names, same) if stale])


def _reducer(ddp_state: ddp.DdpState) -> Any:
    wrapper = ddp_state.ddp()
    return wrapper.reducer if ddp_state.expects_backward and wrapper is not None else None


def _was_reached(ddp_state: ddp.DdpState, times: list[int], version: object) -> bool:
    return times != ddp_state.ready_times or version != gradient_version(
        ddp_state.first_parameter()
    )


def _note_unused(ddp_state: ddp.DdpState, names: list[str]) -> None:
    step, find_unused = (
        ddp_state.recorder.step,
        getattr(ddp_state.ddp(), "find_unused_parameters", False),
    )
    guard.status.unused = facts.Unused(
        tuple(names[:_MOST_NAMES]), len(names), step, callsites.here(), find_unused
    )
    guard.publish_status()
