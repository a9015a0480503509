"""Follows the passes of DistributedSamplers, and tells those that feed training from the rest."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import weakref
from typing import Any, Callable

from ddpguard._capture.core import callsites
from ddpguard._capture.core.failsafe import raise_if_meant_for_script
from ddpguard._capture.core.state import guard
from ddpguard._model.training import Epoch

_MOST_OPEN, _FIRST_KEPT, _LATEST_KEPT = 8, 2, 4
_BEYOND_PREFETCH, _MOST_PASSES_ON_A_FETCH = 200, 16  # backward passes


class _Pass:
    def __init__(self, sampler: Any, indices: Any, step: int) -> None:
        self.sampler, self.indices = weakref.ref(sampler), indices
        self.dataset: Callable[[], Any] = lambda: None
        with contextlib.suppress(TypeError):
            self.dataset = weakref.ref(sampler.dataset)
        shuffle = bool(sampler.shuffle)
        # Without shuffling, torch takes anything for these two.
        seed, epoch = (int(sampler.seed), int(sampler.epoch)) if shuffle else (0, 0)
        length, replicas, rank = len(sampler.dataset), int(sampler.num_replicas), int(sampler.rank)
        self.record = Epoch(0, step, seed, epoch, length, replicas, rank, shuffle, callsites.here())
        self.left = operator.length_hint(indices)
        self.streak = self.idle = self.repeats = 0
        self.feeds = self.is_suspect = False

    def has_the_order_of(self, other: _Pass) -> bool:
        order = operator.attrgetter("seed", "epoch", "length", "rank")
        return self.record.shuffle and order(self.record) == order(other.record)

    def has_the_data_of(self, other: _Pass) -> bool:
        pairs = ((self.sampler(), other.sampler()), (self.dataset(), other.dataset()))
        return any(ours is theirs and ours is not None for ours, theirs in pairs)


class Samplers:
    def __init__(self, on_change: Callable[[bool], None]) -> None:
        self.epochs: tuple[Epoch, ...] = ()
        self.repeated: Epoch | None = None
        self.open: list[_Pass] = []  # those of which a backward pass may yet tell something
        self._fed: list[_Pass] = []  # the latest of each data set
        self._on_change = on_change
        self._count = 0

    def begin(self, sampler: Any, indices: Any, step: int) -> None:
        try:
            new = _Pass(sampler, indices, step)
        except Exception as error:  # a subclass, or a data set, may raise anything
            raise_if_meant_for_script(error)
            guard.note_unchecked(f"the settings of a {type(sampler).__name__} could not be read")
            return
        for earlier in self.open:
            if earlier.has_the_data_of(new) and earlier.is_suspect:
                self._judge(earlier)
        others = [other for other in self.open if other.sampler() is not sampler]
        self.open = [*others, new][-_MOST_OPEN:]

    def start_over(self) -> None:
        """Forget earlier epochs, whose order a new or reloaded model may rightly see again."""
        self._fed = []

    def after_backward(self) -> None:
        for this in list(self.open):
            left = operator.length_hint(this.indices)
            if left < this.left:
                this.streak = this.streak + 1 if this.idle < _MOST_PASSES_ON_A_FETCH else 1
            this.idle, this.left = 0 if left < this.left else this.idle + 1, left
            if this.streak == 2 and not this.feeds:  # validation takes all of its batches at once
                self._note_feeding(this)
            if this.is_suspect and (not left or this.streak >= _BEYOND_PREFETCH):
                self._judge(this)
            if not left or (this.feeds and not this.is_suspect):
                self.open = [other for other in self.open if other is not this]

    def _note_feeding(self, this: _Pass) -> None:
        self._count += 1
        this.feeds, this.record = True, dataclasses.replace(this.record, number=self._count)
        later = (*self.epochs[_FIRST_KEPT:], this.record)
        self.epochs = (*self.epochs[:_FIRST_KEPT], *later[-_LATEST_KEPT:])
        earlier = next((other for other in self._fed if other.has_the_data_of(this)), None)
        if earlier is not None and this.has_the_order_of(earlier):
            this.repeats = earlier.repeats + 1
            is_spent = not operator.length_hint(earlier.indices)
            this.is_suspect = is_spent or this.repeats > 1  # one may be a warm-up
        self._fed = [*(other for other in self._fed if other is not earlier), this][-_MOST_OPEN:]
        self._on_change(False)

    def _judge(self, this: _Pass) -> None:
        """Decide on a repeated order. An endless loader starts it before `set_epoch` is called."""
        this.is_suspect = False
        is_unchanged = getattr(this.sampler(), "epoch", this.record.epoch) == this.record.epoch
        if is_unchanged and self.repeated is None:
            self.repeated = this.record
            self._on_change(True)
