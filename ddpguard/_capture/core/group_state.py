"""Maps one process group to its channels."""

from __future__ import annotations

import re

from ddpguard._capture.core.recorder import CallHandle, ChannelCursor, Recorder
from ddpguard._model import facts
from ddpguard._model.ranks import format_ranges

_HOST_BLOCKING = ("gloo", "mpi")
_MOST_TAGS = 256


class GroupState:
    """What the guard knows of a group.

    It holds no reference to the group, because dropping that may be what closes its connections.
    """

    def __init__(self, recorder: Recorder, name: str, ranks: list[int], backend: str) -> None:
        self.recorder, self.name, self.ranks = recorder, name, ranks
        self.size, self.rank_ranges = len(ranks), format_ranges(ranks)
        self.backend = re.sub(r"\bnccl[\w-]*", "nccl", backend)  # its variants all behave alike
        pairs = [part.split(":") for part in self.backend.split(",") if ":" in part]
        self.backends = {device.strip(): kind.strip() for device, kind in pairs}
        self.batch: list[CallHandle] | None = None  # calls that will be handed over together
        self.checked_device = False
        self.is_lazy = True  # NCCL then has a communicator for each pair, besides the group's
        self._is_batching: bool | None = None  # whether messages have come in batches
        self._timeouts: dict[str, float | None] = {}
        self._collectives: dict[str, ChannelCursor | None] = {}
        self._messages: dict[tuple[str, int | None, bool, int], ChannelCursor | None] = {}

    def _channel(
        self, device: str, source: int | None = None, target: int | None = None, tag: int = 0
    ) -> facts.Channel:
        backend = self.backends.get(device, self.backend)
        key = facts.channel_key(self.name, self.rank_ranges, backend)
        key = key if target is None else facts.message_key(key, source, target, tag)
        is_queued, timeout = backend not in _HOST_BLOCKING, self._timeouts.get(device)
        return facts.Channel(
            key, self.name, self.rank_ranges, backend, is_queued, timeout, source, target, tag
        )

    def cursor(self, device: str) -> ChannelCursor | None:
        """Return the cursor of the group's collectives on a type of device."""
        if device not in self._collectives:
            self._collectives[device] = self.recorder.cursor(self._channel(device))
        return self._collectives[device]

    def message_cursor(
        self, device: str, peer: int | None, sends: bool, tag: int
    ) -> ChannelCursor | None:
        """Return the cursor of the sends to `peer`, or of the receives from it or from any rank."""
        if "ccl" in self.backends.get(device, self.backend):
            tag = 0  # NCCL and its kin ignore tags
            is_batched = self.batch is not None
            if self._is_batching not in (None, is_batched) and self.is_lazy:
                self.mark_messages_incomplete()  # the two kinds have no common order
            self._is_batching = is_batched
        key = (device, peer, sends, tag)
        if key not in self._messages:
            if len(self._messages) >= _MOST_TAGS + 2 * self.size:
                self.mark_messages_incomplete()
                return None
            me, other = self.recorder.identity.rank, None if peer is None else self.ranks[peer]
            source, target = (me, other) if sends else (other, me)
            if source == target:
                return None
            self._messages[key] = self.recorder.cursor(self._channel(device, source, target, tag))
        return self._messages[key]

    def mark_messages_incomplete(self) -> None:
        self.recorder.status.mark_incomplete(facts.message_channel_group(self.name))

    def set_timeouts(self, by_device: dict[str, float | None]) -> None:
        self._timeouts = by_device
        messages = ((key[0], cursor) for key, cursor in self._messages.items())
        for device, cursor in [*self._collectives.items(), *messages]:
            if cursor is not None:
                self.recorder.set_timeout(cursor, by_device.get(device))
