"""Follows one DDP wrapper from pass to pass, and decides when to sample it.

The clock is the number of gradient reductions, on which replicas agree whatever else they do.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import Any, Callable

from ddpguard._capture import torch_compat
from ddpguard._capture.core.ddp_state import DdpState
from ddpguard._capture.core.state import guard
from ddpguard._capture.torch_compat import gradient_version
from ddpguard._capture.torch_types import Optimizer, Tensor
from ddpguard._capture.training import batches, checks, fingerprints, history, optimizers, unowned
from ddpguard._capture.training.device_reads import DeviceReads
from ddpguard._capture.training.finiteness import Losses
from ddpguard._capture.training.modes import Unobserved
from ddpguard._capture.training.weights import WeightHistory
from ddpguard._model.training import BatchSamples, Sample, Weights

_EXTRA_CHECKS = 8  # for non-finite weights, between two samples
_LONG_ALONE, _MOST_UNOWNED_SETS = 16, 3
_SMALL, _PROBED = 1 << 16, 64  # elements


class TrackedModel:
    def __init__(
        self, ddp_state: DdpState, key: str, reads: DeviceReads, on_change: Callable[[bool], None]
    ) -> None:
        self.ddp_state, self.key = ddp_state, key
        self.parameters = ddp_state.parameters
        self.optimizers: list[weakref.ref[Optimizer]] = []
        self.step = self.reductions = 0
        self._reads, self._on_change = reads, on_change
        record = Weights(key, ddp_state.group.rank_ranges)
        self._history = WeightHistory(
            reads.under(checks.WEIGHTS), record, ddp_state.names, on_change
        )
        self._losses = Losses(reads.under(checks.LOSSES), self._suspect)
        self._history.on_finite = self._losses.forget_before
        self._unowned: dict[str, unowned.Unowned] = {}
        self._batches: history.History[Sample] = history.History(recent=6, older=4, first=8)
        self._before: object = None
        self._after: object = None
        self._position = self._update = self._alone = self._checks = 0
        self._bypassed = self._unsynced = self._floats = self._probed_at = 0
        self._open = ""  # how the update so far went without a reduction, if it did
        self._probed: list[Tensor] = []
        self._probe: Tensor | None = None
        self._random_state: Tensor | None = None  # before a forward pass that may be sampled
        self._exchanges = 0
        self.sampled: Sample | None = None  # until the next batch is fetched
        self._is_suspect = self._must_sample = self._has_joined = False
        self._is_deferred = self._is_shared_by_hand = self._follows_exchange = False

    def _gradients(self) -> object:
        """Return a value that changes with the first parameter's gradient, or else the last's."""
        first, last = self.parameters[0](), self.parameters[-1]()
        if first is None or last is None:
            return None
        return gradient_version(first) or gradient_version(last)

    def _calls(self) -> int:
        cursor = self.ddp_state.cursor
        return cursor.position if cursor else 0

    @property
    def is_followed(self) -> bool:
        """Return whether the wrapper lives, or was dropped unused and its module trains alone."""
        is_dropped = not self.ddp_state.reductions and self.parameters[0]() is not None
        return is_dropped or self.ddp_state.ddp() is not None

    def _is_capturing(self) -> bool:
        return self.ddp_state.device_type == "cuda" and torch_compat.is_capturing_graph()

    def before_forward(self) -> None:
        if history.is_due(self.ddp_state.reductions + 1):
            self._note_random_state()

    @checks.BATCHES
    def _note_random_state(self) -> None:
        if not self._is_capturing():
            with Unobserved():
                self._random_state = batches.random_state(self.ddp_state.device)

    def before_backward(self) -> bool:
        """Return whether this pass is to be checked."""
        ddp_state = self.ddp_state
        if ddp_state.ddp() is None and not self.is_followed:
            return False
        if self._is_capturing():
            return False
        if self._open or self._bypassed or self._unsynced:
            self._follows_exchange = ddp_state.recorder.floats - self._floats >= ddp_state.elements
            self._is_shared_by_hand |= self._follows_exchange
        if ddp_state.reductions != self.reductions:
            self._has_joined, self.reductions = True, ddp_state.reductions
        self._before = self._gradients()
        if ddp_state.python_hook:
            self._position = self._calls()
        return True

    def after_backward(self, roots: object) -> bool:
        """Take the samples that are due, and return whether the pass ended in a reduction."""
        ddp_state, before = self.ddp_state, self._before
        is_reduced = ddp_state.reductions != self.reductions
        gradients = self._gradients()
        if not is_reduced and gradients == before:
            return False
        inputs, ddp_state.inputs = ddp_state.inputs, None
        begins_update = before is None or self._after != before
        if begins_update:
            self._begin_update()
        self._after, self.reductions = gradients, ddp_state.reductions
        if is_reduced:
            is_local = ddp_state.python_hook and self._calls() == self._position
            self._is_shared_by_hand |= is_local  # the hook has a scheme of its own
            self._alone, self._open = 0, "unsynced" if is_local else ""
        else:
            self._open = "bypassed" if inputs is None else "unsynced"
        recorder = ddp_state.recorder
        self._floats = recorder.floats
        is_counted = is_reduced or recorder.adapter_counts
        self.step = recorder.step + (0 if is_counted else self._alone + 1)
        self._note_loss(roots, inputs)
        self._take_samples(inputs, roots, is_reduced, begins_update)
        self._random_state = None
        return is_reduced

    @checks.LOSSES
    def _note_loss(self, roots: object, inputs: batches.Inputs | None) -> None:
        self._losses.note(roots, inputs, self._update, self.step)

    @checks.LOSSES
    def _flush_losses(self) -> None:
        self._losses.flush()

    def _begin_update(self) -> None:
        self._update += 1
        self._alone += bool(self._open)
        self._bypassed += self._open == "bypassed"
        self._unsynced += self._open == "unsynced"

    def _due(self, is_reduced: bool, begins_update: bool) -> int | None:
        """Return a due sample's count of updates since the last reduction, or None."""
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
        if self._follows_exchange and self._alone >= _LONG_ALONE:
            self._exchanges += 1  # weights that are averaged by hand are equal only now
            if history.is_due(self._exchanges):
                return self._alone
        return -1 if was_deferred else None

    def _take_samples(
        self, inputs: batches.Inputs | None, roots: object, is_reduced: bool, begins_update: bool
    ) -> None:
        alone = self._due(is_reduced, begins_update)
        if alone is not None:
            self._must_sample = self._is_suspect = False
            self._checks = 0
            moment = Sample(self.reductions, alone, self.step)
            with Unobserved():
                self._flush_losses()
                self._sample_weights(moment)
                self._sample_unowned(moment)
                self._sample_batch(inputs, roots, moment)
        elif self._is_suspect and self._checks < _EXTRA_CHECKS:
            self._is_suspect, self._checks = False, self._checks + 1
            self._check_finite()
        if self._probed:
            self._take_probe()

    @checks.WEIGHTS
    def _take_probe(self) -> None:
        """Copy a few weights after every pass, since any pass may be the last."""
        self._probe, self._probed_at = torch_compat.torch().cat(self._probed), self.reductions

    @checks.WEIGHTS
    def _check_finite(self) -> None:
        with Unobserved():
            self._history.check_finite(self._tensors(), self.step, self._update)

    def _choose_probed(self, tensors: list[Tensor]) -> None:
        """Choose small tensors, since a view keeps the memory of one that the script replaces."""
        readable = filter(torch_compat.is_readable, tensors)
        small = [t for t in readable if t.numel() <= _SMALL and _has_small_storage(t)]
        alike = [t for t in small if (t.device, t.dtype) == (small[0].device, small[0].dtype)]
        dense = list(filter(torch_compat.is_dense, alike))
        self._probed = [fingerprints.spread(t.detach(), _PROBED) for t in dense[:1] + dense[-1:]]

    def _suspect(self) -> None:
        self._is_suspect = self._history.record.spoilt is None
        self._on_change(False)

    def _tensors(self) -> list[Any]:
        return [parameter() for parameter in self.parameters]

    @checks.SETTINGS
    def _settings(self) -> str:
        chosen = [optimizer for known in self.optimizers if (optimizer := known()) is not None]
        return optimizers.describe(chosen) if checks.OPTIMIZERS.is_on else ""

    @checks.WEIGHTS
    def _sample_weights(self, moment: Sample) -> None:
        owned = self._tensors()
        self._choose_probed(owned)
        self.sampled = dataclasses.replace(moment, settings=self._settings() or "")
        self._history.sample(owned, self.sampled, self._update)

    @checks.UNOWNED
    def _sample_unowned(self, moment: Sample) -> None:
        living = {key for key, each in self._unowned.items() if each.optimizer() is not None}
        self._unowned = {k: u for k, u in self._unowned.items() if u.is_lasting or k in living}
        for each in self._unowned.values():
            if (optimizer := each.optimizer()) is not None:
                each.weights.sample(each.tensors(optimizer, self._update), moment, self._update)

    @checks.BATCHES
    def _sample_batch(self, inputs: batches.Inputs | None, roots: Any, moment: Sample) -> None:
        if inputs is None or not getattr(self.ddp_state.ddp(), "training", False):
            return
        before, loss = self._random_state, None
        if before is not None and before.equal(batches.random_state(self.ddp_state.device)):
            loss = roots[0] if type(roots) in (list, tuple) and len(roots) == 1 else roots
        keep = functools.partial(self._batches.add, moment.number)
        batches.take(self._reads.under(checks.BATCHES), inputs, loss, moment, keep)

    def between_steps(self) -> None:
        """Sample again, since weights that noise shifted for the sampled pass may be back now."""
        if not torch_compat.torch().is_grad_enabled():
            self.ddp_state.inputs = None  # no backward pass is coming for them
            return
        moment, self.sampled = self.sampled, None
        if moment is not None and moment.step == self.step and not self._is_capturing():
            self._sample_at_rest(moment)

    @checks.WEIGHTS
    def _sample_at_rest(self, moment: Sample) -> None:
        with Unobserved():
            self._history.sample_at_rest(self._tensors(), moment)

    def watch_unowned(
        self, optimizer: Optimizer, parameters: list[Tensor], is_lasting: bool
    ) -> None:
        """Begin to sample these parameters in this pass, before the optimizer can change them."""
        key = f"{self.key}|{len(parameters)}|{sum(p.numel() for p in parameters)}"
        if key in self._unowned:
            return
        if len(self._unowned) >= _MOST_UNOWNED_SETS:
            guard.note_unchecked(
                f"parameters that DDP does not own are checked for {_MOST_UNOWNED_SETS} "
                "optimizers of a model only"
            )
            return
        record = Weights(key, self.ddp_state.group.rank_ranges, owned=False)
        names = unowned.name(parameters, getattr(self.ddp_state.ddp(), "module", None), optimizer)
        weights = WeightHistory(self._reads.under(checks.UNOWNED), record, names, self._on_change)
        new = unowned.Unowned(weights, optimizer, parameters, self._update, is_lasting)
        self._unowned = {**self._unowned, key: new}
        self._must_sample = True

    def finish(self) -> None:
        if not self._update:
            return
        self._flush_losses()
        for each in self._unowned.values():
            each.is_lasting |= each.optimizer() is not None
        self._sample_at_the_end()

    @checks.WEIGHTS
    def _sample_at_the_end(self) -> None:
        moment = Sample(self.reductions, self._alone, self.step, settings=self._settings() or "")
        if self._probe is not None:
            probed = dataclasses.replace(moment, reductions=self._probed_at)
            self._history.sample_last(self._probe, probed)
        if all(parameter() is not None for parameter in self.parameters):
            self._history.sample_final(self._tensors(), moment, self._update + 1)

    def weights(self) -> list[Weights]:
        owned = dataclasses.replace(
            self._history.record,
            bypassed=self._bypassed,
            unsynced=self._unsynced,
            shared_by_hand=self._is_shared_by_hand,
        )
        return [owned, *(each.weights.record for each in self._unowned.values() if each.is_lasting)]

    def batch_samples(self) -> BatchSamples:
        return BatchSamples(self.key, self._batches.items, self._losses.bad, self._has_joined)


def _has_small_storage(tensor: Any) -> bool:
    """Return whether it is neither a part of a large flat buffer, nor freed."""
    if hasattr(tensor, "untyped_storage"):
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    else:
        elements = tensor.storage().size()
    return bool(0 < elements <= _SMALL)
