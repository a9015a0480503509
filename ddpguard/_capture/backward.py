"""Records the wait for DDP's gradients, and notices a backward pass that leaves some out.

The reducer waits in a callback at the end of the backward pass. The guard queues its own callback
ahead of that one, and reads from the reducer's timings which parameters have become ready.
"""

from __future__ import annotations

import operator
import sys
import threading
from typing import Any

from ddpguard._capture import collectives, completion, ddp, signatures, sites, torch_access
from ddpguard._capture.guard import guard, safely
from ddpguard._capture.patching import patch_everywhere
from ddpguard._capture.recorder import Recorder, Ticket
from ddpguard._capture.training import hooks as training
from ddpguard._record import facts, layout, view

_MOST_NAMES = 40
_NO_BACKWARD = layout.BACKWARD.pack(0, 0)

running: list[Pass] = []  # reentrant checkpoints nest them


class Pass:
    def __init__(self, recorder: Recorder, replicas: list[ddp.Replica], roots: Any) -> None:
        self.recorder, self.replicas = recorder, replicas
        self.thread = threading.get_ident()
        self.is_outermost = not running
        self.site: int = running[0].site if running else recorder.site(sys._getframe(3))
        self.calls_before = recorder.count
        self.versions = [torch_access.gradient_version(r.first_parameter()) for r in replicas]
        self.tickets: list[Ticket] = []
        self.queued = False
        nodes = [getattr(root, "grad_fn", None) for root in signatures.flatten(roots)]
        if torch_access.compiles_backward():
            nodes = []
        self.hooks = [node.register_hook(self._queue) for node in nodes if node is not None]
        stream = replicas[0].stream()
        if self.is_outermost and stream:
            recorder.flags |= view.IN_BACKWARD
            self._announce(layout.BACKWARD.pack(stream.number, self.site))
        running.append(self)

    @property
    def is_waiting(self) -> bool:
        """On a GPU the pass runs, and waits, in the engine's thread."""
        latest = self.recorder.latest
        is_ours = latest is not None and latest.index > self.calls_before
        return latest is not None and is_ours and latest.state == view.BLOCKED

    def _announce(self, intent: bytes) -> None:
        self.recorder.ring[layout.BACKWARD_AT : layout.BACKWARD_AT + len(intent)] = intent

    def _queue(self, *_: Any) -> None:
        if not self.queued:
            self.queued = True
            safely(torch_access.after_this_backward)(self._before_waiting)

    def _before_waiting(self) -> None:
        _record_complete_reductions(self)

    def reduced(self, replica: ddp.Replica, times: list[int]) -> None:
        replica.ready_times, replica.armed = times, False
        replica.reductions += 1
        ddp.refresh_flags(self.recorder)
        if guard.status.unused is not None:
            guard.status.unused = None
            guard.post_status()
        ticket = self.recorder.latest
        if not replica.python_hook:
            ticket = replica.begin(replica.gradients, self.site, self.thread)
        elif ticket and ticket.index > self.calls_before and ticket.state == view.EXPECTED:
            collectives.begin_wait([ticket])  # the hook made the real calls, and they were seen
        else:
            ticket = None
        self.tickets += [ticket] if ticket else []
        self._announce(_NO_BACKWARD)

    def close(self) -> None:
        running.remove(self)
        for hook in self.hooks:
            hook.remove()
        if self.is_outermost:
            self.recorder.flags &= ~view.IN_BACKWARD
            self._announce(_NO_BACKWARD)


def _reducer(replica: ddp.Replica) -> Any:
    wrapper = replica.ddp()
    return wrapper.reducer if replica.armed and wrapper is not None else None


@safely
def _record_complete_reductions(this: Pass) -> None:
    for replica, version in zip(this.replicas, this.versions):
        reducer = _reducer(replica)
        times = [] if reducer is None else reducer.get_backward_stats()
        if reducer is not None and not any(map(operator.eq, times, replica.ready_times)):
            this.reduced(replica, times)
        elif reducer is not None and _was_reached(replica, times, version):
            return  # it may be complete after all, and the models must keep their order


def _was_reached(replica: ddp.Replica, times: list[int], version: object) -> bool:
    gradient = torch_access.gradient_version(replica.first_parameter())
    return times != replica.ready_times or version != gradient


@safely
def _begin(args: Any, kwargs: Any) -> Pass | None:
    recorder = guard.recorder
    if recorder is None:
        return None
    if not recorder.flags & view.BACKWARD_DUE:
        if not ddp.replicas and not torch_access.is_in_backward():
            recorder.count_step(0)  # without DDP, each backward pass is a step
        return None
    armed = [r for r in list(ddp.replicas.values()) if r.armed and r.state.recorder is recorder]
    armed = [replica for replica in armed if replica.first_parameter() is not None]
    return Pass(recorder, armed, args[0] if args else kwargs.get("tensors")) if armed else None


@safely
def _end(this: Pass) -> None:
    this.close()
    for replica, version in zip(this.replicas, this.versions):
        reducer = _reducer(replica)
        if reducer is None:
            continue
        times = reducer.get_backward_stats()
        same = list(map(operator.eq, times, replica.ready_times))
        if not _was_reached(replica, times, version):
            continue
        if not this.is_outermost and any(same):
            continue
        # Two timings can be equal by chance, so the reducer has the last word.
        if not any(same) or not torch_access.reduction_is_unfinished(reducer):
            this.reduced(replica, times)
        else:
            _note_unused(replica, [name for name, stale in zip(replica.names, same) if stale])
    for ticket in this.tickets:
        completion.settle([ticket])


def _note_unused(replica: ddp.Replica, names: list[str]) -> None:
    step, find_unused = (
        replica.state.recorder.step,
        getattr(replica.ddp(), "find_unused_parameters", False),
    )
    guard.status.unused = facts.Unused(
        tuple(names[:_MOST_NAMES]), len(names), step, sites.here(), find_unused
    )
    guard.post_status()


def _wrap_backward(original: Any) -> Any:
    def backward(*args: Any, **kwargs: Any) -> Any:
        models = training.before_backward()
        this = _begin(args, kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if this is not None:
                safely(this.close)()
                if this.tickets:
                    completion.fail(this.tickets, error)
            raise
        if this is not None:
            _end(this)
        if models is not None:
            training.after_backward(models, args[0] if args else kwargs.get("tensors"))
        return result

    return backward


def install() -> None:
    patch_everywhere(torch_access.torch().autograd, "backward", _wrap_backward)
