"""The short way through the backward passes of a lone model, once they have long been alike.

Hooks run with cold caches, where each object touched costs about a microsecond. So one object
serves pass after pass, and of the review it keeps only what cannot wait. Anything unusual ends the
routine, as does the end of a run of reductions; a later review may start another.
"""

from __future__ import annotations

from operator import eq
from threading import get_ident
from typing import Any

from ddpguard._capture import ddp, torch_access
from ddpguard._capture.guard import absorb, guard
from ddpguard._capture.passes import INTENT, Pass, running
from ddpguard._capture.recorder import Ticket
from ddpguard._capture.torch_access import autograd, gradient_version, is_finite_cpu_scalar
from ddpguard._capture.training import history, state
from ddpguard._capture.training.model import Model
from ddpguard._record.view import BACKWARD_DUE, DONE, IN_BACKWARD


class Routine(Pass):
    __slots__ = (
        "_is_on_host",
        "_last",
        "_last_untimed",
        "_model",
        "_repeated",
        "_roots",
        "_samplers",
        "_state",
        "is_timed",
        "replica",
    )

    def __init__(self, model: Model, known: state.State) -> None:
        replica, count = model.replica, model.reductions
        super().__init__(replica.recorder, [], None)
        self.replica, self._model = replica, model
        self._state, self._samplers = known, known.samplers
        is_blocking = replica.stream is not None and not replica.stream.channel.queued
        self._is_on_host = is_blocking and replica.device_type == "cpu"
        self._last = count + history.skimmed_after(count)
        self._last_untimed = count + history.untimed_after(count)
        self.is_timed = count == self._last_untimed
        self._roots: Any = None  # until the pass has been skimmed, unless known to be finite
        self._repeated: Ticket | None = None  # a call that the next pass may record again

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
        self._roots = None if is_finite_cpu_scalar(roots) else roots  # now, while it is in cache
        self.armed = [(replica, gradient_version(first))]
        self.open(roots)
        return True

    def before_waiting(self) -> None:
        try:
            replica, ticket = self.replica, self._repeated
            wrapper = replica.ddp() if replica.armed else None
            is_calm = guard.on and guard.verdict is None and guard.status.exit is None
            if ticket is not None and ticket.site == self.site and is_calm and wrapper is not None:
                times = wrapper.reducer.get_backward_stats()
                if True not in map(eq, times, replica.ready_times):
                    recorder = self.recorder
                    replica.ready_times, replica.armed = times, False
                    replica.reductions += 1
                    recorder.flags &= ~BACKWARD_DUE
                    recorder.write(ticket)
                    self.tickets, recorder.words[INTENT] = (ticket,), 0
                    return
        except Exception as error:
            absorb(error)
        self._repeated = None
        super().before_waiting()

    def end(self) -> None:
        ticket, recorder = self._repeated, self.recorder
        if ticket is not None and self.tickets:  # what is left of `close` and `settle`
            running.remove(self)
            self.hooks.clear()
            recorder.flags &= ~IN_BACKWARD
            ticket.mark(DONE)
            if self.is_timed:
                recorder.count_wait(ticket)
        else:
            super().end()
            if self._is_on_host and self.tickets and not self.tickets[0].flags:
                self._repeated = self.tickets[0]
        roots, self._roots, model = self._roots, None, self._model
        is_usual = model.skim(roots)
        if not is_usual or model.reductions >= self._last:
            recorder.routine = None
        if is_usual and model.reductions >= self._last_untimed:
            self.is_timed = True
            self._state.time(model)
        if self._samplers.open:
            self._samplers.after_backward()


def start_if_due() -> None:
    """After a review."""
    known = state.current()
    followed = [model for model in known.models.values() if model.is_followed]
    if len(followed) == len(ddp.replicas) == 1 and followed[0].is_in_routine:
        followed[0].replica.recorder.routine = Routine(followed[0], known)
