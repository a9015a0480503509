"""The short way through the backward passes of a lone model, once they have long been alike.

Hooks run with cold caches, where each object touched costs about a microsecond. So one object
serves pass after pass, and of the review it keeps only what cannot be put off. Anything unusual
ends the routine, as does the end of a run of reductions; a later review may start another.
"""

from __future__ import annotations

from operator import eq
from threading import get_ident
from typing import Any

from ddpguard._capture import ddp, torch_access
from ddpguard._capture.passes import INTENT, Pass, running
from ddpguard._capture.torch_access import autograd, gradient_version
from ddpguard._capture.training import history, state
from ddpguard._capture.training.model import Model
from ddpguard._record.view import BACKWARD_DUE, DONE


class Routine(Pass):
    __slots__ = (
        "_host_stream",
        "_last",
        "_last_untimed",
        "_model",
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
        self._host_stream = replica.stream if is_blocking and replica.device_type == "cpu" else None
        self._last = count + history.skimmed_after(count)
        self._last_untimed = count + history.untimed_after(count)
        self.is_timed = count == self._last_untimed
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

    def begin_wait(self) -> None:
        """A full reduction on the host needs none of the care for several models or a device."""
        replica, recorder, stream = self.replica, self.recorder, self._host_stream
        wrapper = replica.ddp()
        is_due = replica.armed and recorder.routine is self
        if is_due and stream is not None and wrapper is not None:
            times = wrapper.reducer.get_backward_stats()
            if not any(map(eq, times, replica.ready_times)):
                replica.ready_times, replica.armed = times, False
                replica.reductions += 1
                recorder.flags &= ~BACKWARD_DUE
                self.tickets = (recorder.begin(stream, replica.gradients, self.site, self.thread),)
                recorder.words[INTENT] = 0
                self._skim()
                return
        super().begin_wait()

    def end(self) -> None:
        if self._roots is None:  # it was skimmed during its wait
            self.close()
            self.tickets[0].mark(DONE)
            if self.is_timed:
                self.recorder.count_wait(self.tickets[0])
        else:
            super().end()
            self._skim()

    def _skim(self) -> None:
        roots, self._roots, model = self._roots, None, self._model
        is_usual = model.skim(roots)
        if not is_usual or model.reductions >= self._last:
            self.recorder.routine = None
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
