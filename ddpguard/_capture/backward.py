"""Records the wait for DDP's gradients, and notices a backward pass that leaves some out.

The reducer waits in a callback at the end of the backward pass. The guard queues its own callback
ahead of that one, and reads from the reducer's timings which parameters have become ready.

All of this runs with cold caches, where even an empty function takes a microsecond or two. So it
makes few calls, catches its faults without `safely`, and leaves what it can to that callback, while
the gradients are under way.
"""

from __future__ import annotations

import operator
import sys
from threading import get_ident
from typing import Any, Tuple

from ddpguard._capture import collectives, completion, ddp, sites, torch_access
from ddpguard._capture.guard import absorb, guard, safely
from ddpguard._capture.patching import patch_everywhere
from ddpguard._capture.recorder import Recorder, Ticket
from ddpguard._capture.torch_access import autograd, gradient_version
from ddpguard._capture.training import state as training
from ddpguard._capture.training.state import Review
from ddpguard._record import facts, layout, view
from ddpguard._record.view import BACKWARD_DUE, IN_BACKWARD

_MOST_NAMES = 40
_INTENT = layout.BACKWARD_AT // 8

Armed = Tuple[ddp.Replica, object]  # with the version of its first gradient before the pass

running: list[Pass] = []  # reentrant checkpoints nest them


class Pass:
    """One in which some DDP wrapper expects gradients."""

    __slots__ = (
        "armed",
        "calls_before",
        "held_by",
        "hooks",
        "is_announced",
        "is_outermost",
        "is_queued",
        "recorder",
        "review",
        "site",
        "thread",
        "tickets",
    )

    def __init__(
        self, recorder: Recorder, armed: list[Armed], roots: Any, review: Review | None
    ) -> None:
        self.recorder, self.armed, self.review = recorder, armed, review
        self.thread = get_ident()
        self.is_outermost = not running
        self.site: int = running[0].site if running else recorder.sites.number(sys._getframe(3))
        self.calls_before = recorder.count
        self.tickets: tuple[Ticket, ...] = ()
        self.held_by: Ticket | None = None  # its only call, if that blocks the training thread
        self.hooks, self.is_queued = {0: self._queue}, False
        autograd.hook_roots(roots, self.hooks)
        stream = None if running else armed[0][0].stream
        self.is_announced = stream is not None
        if stream is not None:
            recorder.flags |= IN_BACKWARD
            recorder.words[_INTENT] = self.site << 32 | stream.number
        running.append(self)

    @property
    def is_waiting(self) -> bool:
        """On a GPU the pass runs, and waits, in the engine's thread."""
        latest = self.recorder.latest
        is_ours = latest is not None and latest.index > self.calls_before
        return latest is not None and is_ours and latest.state == view.BLOCKED

    def _queue(self, _: Any) -> None:
        try:
            if not self.is_queued:  # old torch runs over the hooks in place, so they stay for now
                self.is_queued = True
                autograd.queue_callback(self.before_waiting)
        except Exception as error:
            absorb(error)

    def before_waiting(self) -> None:
        self.hooks.clear()
        try:
            if guard.on and self._note_reductions() and self.review is not None:
                self.review.while_waiting()
        except Exception as error:
            absorb(error)

    def _note_reductions(self) -> bool:
        """False if one may be complete after all, since the models must keep their order."""
        for replica, version in self.armed:
            reducer = _reducer(replica)
            if reducer is None:
                continue
            times = reducer.get_backward_stats()
            if not any(map(operator.eq, times, replica.ready_times)):
                self.reduced(replica, times)
            elif _was_reached(replica, times, version):
                return False
        return True

    def reduced(self, replica: ddp.Replica, times: list[int]) -> None:
        recorder = self.recorder
        replica.ready_times, replica.armed = times, False
        replica.reductions += 1
        ddp.refresh_flags(recorder)
        if guard.status.unused is not None:
            guard.status.unused = None
            guard.post_status()
        ticket = recorder.latest
        if not replica.python_hook:
            ticket = replica.begin(replica.gradients, self.site, self.thread)
        elif ticket and ticket.index > self.calls_before and ticket.state == view.EXPECTED:
            collectives.begin_wait([ticket])  # the hook made the real calls, and they were seen
        else:
            ticket = None
        if ticket is not None:
            is_alone = not self.tickets and self.thread in recorder.main_threads
            self.held_by = ticket if is_alone and not ticket.stream.channel.queued else None
            self.tickets += (ticket,)
        recorder.words[_INTENT], self.is_announced = 0, False

    def close(self) -> None:
        running.remove(self)
        self.hooks.clear()
        if self.is_outermost:
            self.recorder.flags &= ~IN_BACKWARD
        if self.is_announced:
            self.recorder.words[_INTENT] = 0


def _reducer(replica: ddp.Replica) -> Any:
    wrapper = replica.ddp()
    return wrapper.reducer if replica.armed and wrapper is not None else None


def _was_reached(replica: ddp.Replica, times: list[int], version: object) -> bool:
    gradient = gradient_version(replica.first_parameter())
    return times != replica.ready_times or version != gradient


def _begin(recorder: Recorder, roots: Any) -> tuple[Pass | None, Review | None]:
    is_nested = autograd.current_task() != -1
    review = None if is_nested else Review(training.current(), roots)
    if not recorder.flags & BACKWARD_DUE:
        if not ddp.replicas and not is_nested:
            recorder.count_step(0)  # without DDP, each backward pass is a step
        return None, review
    armed: list[Armed] = []
    for replica in tuple(ddp.replicas.values()):
        is_due = replica.armed and replica.recorder is recorder
        if is_due and (first := replica.first_parameter()) is not None:
            armed.append((replica, gradient_version(first)))
    return Pass(recorder, armed, roots, review) if armed else None, review


def _end(this: Pass | None, review: Review | None) -> None:
    if this is not None:
        this.close()
        for replica, version in this.armed:
            if replica.armed:
                _judge_unfinished(this, replica, version)
        if this.held_by is not None:
            this.held_by.release_host()
        else:
            for ticket in this.tickets:
                completion.settle([ticket])
    if review is not None and review.is_open:
        review.close()


def _judge_unfinished(this: Pass, replica: ddp.Replica, version: object) -> None:
    reducer = _reducer(replica)
    if reducer is None:
        return
    times = reducer.get_backward_stats()
    same = list(map(operator.eq, times, replica.ready_times))
    if not _was_reached(replica, times, version) or (not this.is_outermost and any(same)):
        return
    # Two timings can be equal by chance, so the reducer has the last word.
    if not any(same) or not torch_access.reduction_is_unfinished(reducer):
        this.reduced(replica, times)
    else:
        _note_unused(replica, [name for name, stale in zip(replica.names, same) if stale])


def _note_unused(replica: ddp.Replica, names: list[str]) -> None:
    step, find_unused = (
        replica.recorder.step,
        getattr(replica.ddp(), "find_unused_parameters", False),
    )
    guard.status.unused = facts.Unused(
        tuple(names[:_MOST_NAMES]), len(names), step, sites.here(), find_unused
    )
    guard.post_status()


def _wrap_backward(original: Any) -> Any:
    def backward(*args: Any, **kwargs: Any) -> Any:
        recorder, this, review = guard.recorder, None, None
        try:
            if recorder is not None:
                this, review = _begin(recorder, args[0] if args else kwargs.get("tensors"))
        except Exception as error:
            absorb(error)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if this is not None:
                safely(this.close)()
                if this.tickets:
                    completion.fail(this.tickets, error)
            raise
        try:
            if guard.on:
                _end(this, review)
        except Exception as error:
            absorb(error)
        return result

    return backward


def install() -> None:
    autograd.look_up()
    patch_everywhere(torch_access.torch().autograd, "backward", _wrap_backward)
