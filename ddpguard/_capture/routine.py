"""The short way through the backward passes of a lone model, once they have long been alike.

Hooks run with cold caches, where each object touched costs about a microsecond. So one object
serves pass after pass, and of the review it keeps only what cannot wait. Anything unusual ends the
routine, as does the next sample or timing; a later review may start another.
"""

from __future__ import annotations

from operator import eq
from threading import get_ident
from typing import Any

from ddpguard._capture import ddp, torch_access
from ddpguard._capture.guard import absorb, guard
from ddpguard._capture.passes import INTENT, Pass, running
from ddpguard._capture.torch_access import autograd, gradient_version
from ddpguard._capture.training import history, state
from ddpguard._capture.training.model import Model
from ddpguard._capture.training.samplers import Samplers
from ddpguard._record.view import BACKWARD_DUE, DONE


class Routine(Pass):
    __slots__ = ("_is_on_host", "_last", "_model", "_roots", "_samplers", "replica")

    def __init__(self, model: Model, samplers: Samplers) -> None:
        replica = model.replica
        super().__init__(replica.recorder, [], None)
        self.replica, self._model, self._samplers = replica, model, samplers
        is_blocking = replica.stream is not None and not replica.stream.channel.queued
        self._is_on_host = is_blocking and replica.device_type == "cpu"
        self._last = model.reductions + history.skimmed_after(model.reductions)
        self._roots: Any = None  # until the pass has been skimmed

    def admits(self, roots: Any) -> bool:
        """If so, the pass is open."""
        replica = self.replica
        first = replica.first_parameter()
        is_due = replica.armed and replica.reductions == self._model.reductions
        is_other = running or get_ident() != self.thread or autograd.current_task() != -1
        if not is_due or is_other or first is None or replica.python_hook:
            return False
        if replica.device_type == "cuda" and torch_access.is_capturing_graph():
            return False
        self._roots, self.armed = roots, [(replica, gradient_version(first))]
        self.open(roots)
        return True

    def before_waiting(self) -> None:
        try:
            replica, recorder = self.replica, self.recorder
            wrapper, stream = replica.ddp(), replica.stream
            if self._is_on_host and replica.armed and guard.on and stream and wrapper is not None:
                times = wrapper.reducer.get_backward_stats()
                if not any(map(eq, times, replica.ready_times)):
                    replica.ready_times, replica.armed = times, False
                    replica.reductions += 1
                    recorder.flags &= ~BACKWARD_DUE
                    ticket = recorder.begin(stream, replica.gradients, self.site, self.thread)
                    self.tickets, recorder.words[INTENT] = (ticket,), 0
                    self._skim()
                    return
        except Exception as error:
            absorb(error)
        super().before_waiting()

    def end(self) -> None:
        if self._roots is None:  # it went the short way, and its wait is not among those timed
            self.close()
            self.tickets[0].mark(DONE)
        else:
            super().end()
            self._skim()

    def _skim(self) -> None:
        roots, self._roots = self._roots, None
        if not self._model.skim(roots) or self.replica.reductions >= self._last:
            self.recorder.routine = None
        if self._samplers.open:
            self._samplers.after_backward()


def start_if_due() -> None:
    """After a review."""
    known = state.current()
    followed = [model for model in known.models.values() if model.is_followed]
    if len(followed) == len(ddp.replicas) == 1 and followed[0].is_in_routine:
        followed[0].replica.recorder.routine = Routine(followed[0], known.samplers)
