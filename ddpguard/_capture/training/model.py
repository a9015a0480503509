"""Follows one DDP wrapper from pass to pass, and decides when to look at it.

The clock is the number of gradient reductions, on which replicas agree whatever else they do.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, Callable

from ddpguard._capture import torch_access
from ddpguard._capture.ddp import Replica
from ddpguard._capture.torch_access import gradient_version
from ddpguard._capture.training import batches, fingerprints, history, optimizers, unowned
from ddpguard._capture.training.finiteness import Losses
from ddpguard._capture.training.readings import Readings
from ddpguard._capture.training.weights import Track
from ddpguard._record.training import Feed, Sample, Weights

_EXTRA_CHECKS = 8  # for non-finite weights, between two samples
_LONG_ALONE, _MOST_UNOWNED_SETS = 16, 3
_SMALL, _PROBED = 1 << 16, 64  # elements


class Model:
    def __init__(
        self, replica: Replica, key: str, readings: Readings, on_change: Callable[[bool], None]
    ) -> None:
        self.replica, self.key = replica, key
        self.parameters = replica.parameters
        self.optimizers: list[weakref.ref[Any]] = []
        self.step = self.reductions = 0
        self._readings, self._on_change = readings, on_change
        self._track = Track(readings, Weights(key, replica.state.folded), replica.names, on_change)
        self._losses = Losses(readings, self._suspect)
        self._track.on_finite = self._losses.forget_before
        self._unowned: dict[str, unowned.Unowned] = {}
        self._batches: history.History[Sample] = history.History(recent=6, older=4, first=8)
        self._before: object = None
        self._after: object = None
        self._position = self._update = self._alone = self._checks = 0
        self._bypassed = self._unsynced = self._floats = self._probed_at = 0
        self._open = ""  # how the update so far went without a reduction, if it did
        self._probed: list[Any] = []
        self._probe: Any = None
        self.sampled: Sample | None = None  # until the next batch is fetched
        self._is_suspect = self._must_sample = self._has_joined = False
        self._is_deferred = self._is_shared_by_hand = False

    def _gradients(self) -> object:
        """Changes whenever they do. The first parameter stands for all, or else the last."""
        first, last = self.parameters[0](), self.parameters[-1]()
        if first is None or last is None:
            return None
        return gradient_version(first) or gradient_version(last)

    def _calls(self) -> int:
        stream = self.replica.stream
        return stream.position if stream else 0

    @property
    def is_followed(self) -> bool:
        """A wrapper that was dropped before it was ever used leaves its module training alone."""
        is_dropped = not self.replica.reductions and self.parameters[0]() is not None
        return is_dropped or self.replica.ddp() is not None

    def before_backward(self) -> bool:
        """Whether to look at this pass."""
        replica = self.replica
        if replica.ddp() is None and not self.is_followed:
            return False
        if replica.device_type == "cuda" and torch_access.is_capturing_graph():
            return False
        if self._open or self._bypassed or self._unsynced:
            sent = replica.recorder.floats - self._floats
            self._is_shared_by_hand |= sent >= replica.elements
        if replica.reductions != self.reductions:
            self._has_joined, self.reductions = True, replica.reductions
        self._before = self._gradients()
        if replica.python_hook:
            self._position = self._calls()
        return True

    def after_backward(self, roots: Any) -> bool:
        """Whether it ends in a reduction."""
        replica, before = self.replica, self._before
        is_reduced = replica.reductions != self.reductions
        gradients = self._gradients()
        if not is_reduced and gradients == before:
            return False
        inputs, replica.inputs = replica.inputs, None
        begins_update = before is None or self._after != before
        if begins_update:
            self._begin_update()
        self._after, self.reductions = gradients, replica.reductions
        if is_reduced:
            is_local = replica.python_hook and self._calls() == self._position
            self._is_shared_by_hand |= is_local  # the hook has a scheme of its own
            self._alone, self._open = 0, "unsynced" if is_local else ""
        else:
            self._open = "bypassed" if inputs is None else "unsynced"
        recorder = replica.recorder
        self._floats = recorder.floats
        is_counted = is_reduced or recorder.adapter_counts
        self.step = recorder.step + (0 if is_counted else self._alone + 1)
        self._losses.note(roots, inputs, self._update, self.step)
        self._look(inputs, is_reduced, begins_update)
        return is_reduced

    def _begin_update(self) -> None:
        self._update += 1
        self._alone += bool(self._open)
        self._bypassed += self._open == "bypassed"
        self._unsynced += self._open == "unsynced"

    def _due(self, is_reduced: bool, begins_update: bool) -> int | None:
        """If a sample is due, its count of updates since the last reduction."""
        was_deferred, self._is_deferred = self._is_deferred, False
        if is_reduced and (was_deferred or self._must_sample):
            return 0
        if is_reduced and history.is_due(self.reductions):
            # Methods such as SAM shift each rank's weights for this pass, and undo it afterwards.
            self._is_deferred = bool(self._unsynced)
            return None if self._is_deferred else 0
        if is_reduced or not begins_update:
            return None
        is_steady = self._alone >= _LONG_ALONE or (self._alone > 0 and not self.reductions)
        if is_steady and history.is_due(self._alone):
            return self._alone
        return -1 if was_deferred else None

    def _look(self, inputs: batches.Inputs | None, is_reduced: bool, begins_update: bool) -> None:
        alone = self._due(is_reduced, begins_update)
        if alone is not None:
            self._must_sample = self._is_suspect = False
            self._checks = 0
            with torch_access.torch().no_grad():
                self._sample(inputs, self._moment(alone))
        elif self._is_suspect and self._checks < _EXTRA_CHECKS:
            self._is_suspect, self._checks = False, self._checks + 1
            with torch_access.torch().no_grad():
                self._track.check_finite(self._tensors(), self.step, self._update)
        # Any pass may be the last, and later changes, such as copying in an average, are no fault.
        if self._probed:
            self._probe, self._probed_at = torch_access.torch().cat(self._probed), self.reductions

    def _choose_probed(self, tensors: list[Any]) -> None:
        """Small ones, since a view keeps its tensor's memory if the script replaces that."""
        small = [t for t in tensors if torch_access.is_readable(t) and t.numel() <= _SMALL]
        alike = [t for t in small if (t.device, t.dtype) == (small[0].device, small[0].dtype)]
        dense = list(filter(torch_access.is_dense, alike))
        self._probed = [fingerprints.spread(t.detach(), _PROBED) for t in dense[:1] + dense[-1:]]

    def _suspect(self) -> None:
        self._is_suspect = self._track.record.spoilt is None
        self._on_change(False)

    def _tensors(self) -> list[Any]:
        return [parameter() for parameter in self.parameters]

    def _moment(self, alone: int) -> Sample:
        chosen = [optimizer for known in self.optimizers if (optimizer := known()) is not None]
        return Sample(self.reductions, alone, self.step, settings=optimizers.describe(chosen))

    def _sample(self, inputs: batches.Inputs | None, moment: Sample) -> None:
        owned = self._tensors()
        self._losses.flush()
        self._choose_probed(owned)
        self._track.sample(owned, moment, self._update)
        self.sampled = moment
        bare = dataclasses.replace(moment, settings="")
        self._unowned = {k: u for k, u in self._unowned.items() if u.is_lasting or u.optimizer()}
        for each in self._unowned.values():
            if each.optimizer() is not None:
                each.track.sample(each.tensors(self._update), bare, self._update)

        def receive(words: str) -> None:
            self._batches.add(bare.number, dataclasses.replace(bare, parts=words))

        if inputs is not None and getattr(self.replica.ddp(), "training", False):
            batches.take(self._readings, inputs, receive)

    def between_steps(self) -> None:
        """Weights that were shifted for the sampled pass, as by weight noise, are back by now."""
        if not torch_access.torch().is_grad_enabled():
            self.replica.inputs = None  # no backward pass is coming for them
            return
        moment, self.sampled = self.sampled, None
        if moment is None or moment.step != self.step:
            return
        if self.replica.device_type != "cuda" or not torch_access.is_capturing_graph():
            with torch_access.torch().no_grad():
                self._track.sample_at_rest(self._tensors(), moment)

    def watch_unowned(self, optimizer: Any, parameters: list[Any], is_lasting: bool) -> None:
        """Their first sample is taken in this pass, before the optimizer can have changed them."""
        key = f"{self.key}|{len(parameters)}|{sum(p.numel() for p in parameters)}"
        if key in self._unowned or len(self._unowned) >= _MOST_UNOWNED_SETS:
            return
        record = Weights(key, self.replica.state.folded, owned=False)
        names = unowned.name(parameters, getattr(self.replica.ddp(), "module", None))
        track = Track(self._readings, record, names, self._on_change)
        new = unowned.Unowned(track, optimizer, parameters, self._update, is_lasting)
        self._unowned = {**self._unowned, key: new}
        self._must_sample = True

    def finish(self) -> None:
        if not self._update:
            return
        self._losses.flush()
        for each in self._unowned.values():
            each.is_lasting |= each.optimizer() is not None
        moment = self._moment(self._alone)
        if self._probe is not None:
            probed = dataclasses.replace(moment, reductions=self._probed_at)
            self._track.sample_last(self._probe, probed)
        if all(parameter() is not None for parameter in self.parameters):
            self._track.sample_final(self._tensors(), moment, self._update + 1)

    def weights(self) -> list[Weights]:
        owned = dataclasses.replace(
            self._track.record,
            bypassed=self._bypassed,
            unsynced=self._unsynced,
            shared_by_hand=self._is_shared_by_hand,
        )
        return [owned, *(each.track.record for each in self._unowned.values() if each.is_lasting)]

    def feed(self) -> Feed:
        return Feed(self.key, self._batches.items, self._losses.bad, self._has_joined)
