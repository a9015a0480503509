"""Knows what a queued call runs behind on its own rank, and which other ranks it needs."""

from __future__ import annotations

import functools

from ddpguard._model import view
from ddpguard._model.majority import grouped
from ddpguard._model.view import Call, Rank

UNFINISHED = (view.OPEN, view.EXPECTED, view.BLOCKED, view.QUEUED)
_TO_ROOT = ("reduce", "gather")
# Once a queue stands still, the call that holds it is among its oldest.
_OLDEST = 8
_QUICKLY_SENT = 1 << 16  # elements


def sure_needs(rank: Rank, call: Call) -> tuple[int, ...]:
    """Return the ranks without which the call cannot end, however little data it moves.

    A rank that only sends may hand its data to a buffer and be done.
    """
    channel, signature = call.channel, call.signature
    if channel.target is not None:
        is_receiving = channel.target == rank.rank and signature.elements != 0
        return (channel.source,) if is_receiving and channel.source is not None else ()
    if signature.op == view.DDP_BUCKETS:
        return ()
    if signature.op == "all_to_all":  # uneven splits may leave out some pairs
        return channel.members if signature.reduce_op == view.EQUAL_SPLITS else ()
    if signature.root is None:
        return channel.members
    roots = channel.members[signature.root : signature.root + 1]
    if signature.op in _TO_ROOT:
        return channel.members if rank.rank in roots else ()
    return () if rank.rank in roots else roots


def partners(call: Call) -> tuple[int, ...]:
    channel = call.channel
    if channel.source is None or channel.target is None:
        return channel.members
    return channel.source, channel.target


def has_begun(call: Call) -> bool:
    """Return whether its stream has reached it, or else whether that cannot be seen."""
    return call.gpu is None or call.state not in UNFINISHED or bool(call.gpu.has_begun)


def is_seen_unfinished(call: Call) -> bool:
    """Return whether its end would have shown, as it does not if nothing has got to its wait."""
    gpu = call.gpu
    is_awaited = call.state in (view.QUEUED, view.BLOCKED) and (not gpu or gpu.holds_stream)
    return is_awaited or bool(gpu and gpu.is_running)


def is_large(call: Call) -> bool:
    return (call.signature.elements or 0) > _QUICKLY_SENT


def unit(call: Call) -> int:
    """Return its place among the rank's calls. The calls of a batch share one."""
    return call.gpu.batch if call.gpu and call.gpu.batch else call.index


class Order:
    """The order of one rank's calls: within each stream, and within each communicator."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._communicators: dict[str, list[Call]] = {"": []}

    @functools.cached_property
    def _ended(self) -> dict[str, int]:
        """Return the position of the latest call on each channel that is known to have ended."""
        return {c.channel.key: c.position for c in self.rank.calls if c.state == view.DONE}

    @functools.cached_property
    def _unfinished(self) -> dict[int, Call]:
        """Return them by index. The end of a call that nothing awaits shows by a later one's."""
        calls = self.rank.calls
        ended = {c.channel.communicator: c for c in calls if c.state == view.DONE}
        ended_at = {name: unit(call) for name, call in ended.items() if name}
        return {
            call.index: call
            for call in calls
            if call.state in UNFINISHED
            and call.channel.queued
            and unit(call) >= ended_at.get(call.channel.communicator, 0)
        }

    @functools.cached_property
    def _streams(self) -> dict[int, list[Call]]:
        awaited = [call for call in self._unfinished.values() if call.state == view.QUEUED]
        awaited.sort(key=lambda call: call.awaited_after)
        return {k: calls[:_OLDEST] for k, calls in grouped(awaited, lambda c: c.stream).items()}

    @functools.cached_property
    def _batches(self) -> dict[int, list[Call]]:
        return grouped((c for c in self._unfinished.values() if c.gpu and c.gpu.batch), unit)

    def counterpart(self, call: Call) -> Call | None:
        """Return this rank's side of another rank's call, if it is among those that were read."""
        key, position = call.channel.key, call.position
        calls = reversed(self.rank.calls)
        return next((c for c in calls if c.position == position and c.channel.key == key), None)

    def is_unread(self, call: Call) -> bool:
        """Return whether the rank has made its side, but the records do not show how that fares."""
        key = call.channel.key
        is_made = self.rank.positions.get(key, 0) >= call.position
        return is_made and not self.counterpart(call) and self._ended.get(key, 0) < call.position

    def is_unfinished(self, call: Call) -> bool:
        return call.index in self._unfinished

    def batch_of(self, call: Call) -> list[Call]:
        """Return the calls that begin and end together with this one, itself included."""
        is_batched = call.gpu is not None and call.gpu.batch
        return self._batches.get(unit(call), [call]) if is_batched else [call]

    def on_communicator(self, name: str) -> list[Call]:
        if name not in self._communicators:
            calls = [c for c in self._unfinished.values() if c.channel.communicator == name]
            later = [call for call in calls[_OLDEST:] if call.state != view.QUEUED]
            self._communicators[name] = calls[:_OLDEST] + later
        return self._communicators[name]

    def ahead_on_communicator(self, call: Call) -> list[Call]:
        calls, own = self.on_communicator(call.channel.communicator), unit(call)
        return [c for c in calls if c.index < own and unit(c) < own]

    def awaited_before(self, index: int) -> list[Call]:
        """Return the calls that any stream was told to wait for before that call was made."""
        return [c for calls in self._streams.values() for c in calls if c.awaited_after < index]

    def futures(self) -> list[Call]:
        """Return the collectives for which a stream may wait unseen, by `get_future().wait()`."""
        expected = (call for call in self._unfinished.values() if call.state == view.EXPECTED)
        return [call for call in expected if call.gpu and call.channel.target is None]

    def ahead_in_stream(self, call: Call) -> list[Call]:
        stream = call.issued_in
        if stream is None or (call.gpu and call.gpu.has_begun):
            return []
        ahead = [c for c in self._streams.get(stream, []) if c.awaited_after < unit(call)]
        joined = self._unfinished.get(call.gpu.after) if call.gpu else None
        return ahead if joined is None else [*ahead, joined]

    def synchronized(self) -> list[Call]:
        """Return the calls whose end the host waits for, in `synchronize` or a copy."""
        wait = self.rank.gpu_wait
        if wait is None:
            return []
        if wait.stream:
            joined = self._unfinished.get(wait.after)
            return [*self._streams.get(wait.stream, []), *filter(None, [joined])]
        on_gpu = (c for c in self._unfinished.values() if c.gpu and c.gpu.device == wait.device)
        own = [call for call in on_gpu if not call.flags & view.SIDE_THREAD]
        heads = {call.index for calls in self._streams.values() for call in calls}
        return [call for call in own if call.state != view.QUEUED or call.index in heads]
