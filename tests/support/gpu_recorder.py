"""Writes the records of a simulated rank, at the moments at which the capture code does."""

import copy
import dataclasses

from ddpguard._model import facts, view
from support import records

THREAD = 1 << 40
_QUIET_AFTER, _STACKS_EVERY = 0.3, 1.0


class Recorder:
    """A rank's record. Calls are replaced and never changed, so that its views can share them."""

    def __init__(self, number, size, clock):
        self.rank, self.views, self._clock = records.Rank(number, size), [], clock
        self.rank.other_threads = True
        self.synchronizing = None  # a stream, and since when
        self._markers, self._awaited, self._after = {}, {}, {}  # by stream
        self._sends, self._running = [], set()
        self._moved_at, self._count, self._gpu_wait = clock(), 0, None
        self.beat()

    def look(self):
        """Keep what a monitor would read now."""
        seen = copy.copy(self.rank)
        seen.calls, seen.positions = list(seen.calls), dict(seen.positions)
        seen.now = self._clock()
        self.views.append(seen)

    def begin(self, channel, signature, stream=None, batch=0, holds_thread=False):
        index = self.rank.total_calls + 1
        gpu = stream and view.OnGpu(0, stream, self._after.get(stream, 0), batch, bool(batch))
        waiter = THREAD if holds_thread or not stream else stream
        ago = records.NOW - self._clock()
        self.rank.call(signature, view.BLOCKED, channel, ago, stream=waiter, gpu=gpu)
        return index

    def change(self, indices, on_gpu=None, **fields):
        for index in indices:
            call = self.rank.calls[index - 1]
            gpu = call.gpu._replace(**on_gpu) if on_gpu else call.gpu
            self.rank.calls[index - 1] = dataclasses.replace(call, gpu=gpu, **fields)

    def mark(self, stream, indices, flag):
        """Return the step in which the GPU passes an event. The heartbeat then sets the flag."""
        passed = []
        self._markers.setdefault(stream, []).append((passed, indices, flag))
        return lambda: passed.append(True) or True

    def mark_open(self, indices, is_running=None):
        self.change(indices, {"holds_stream": False}, state=view.OPEN)
        if is_running:
            self._sends.append((indices, is_running))

    def await_in(self, stream, indices, state):
        count = self.rank.total_calls
        self.change(indices, at=self._clock(), awaited_after=count, stream=stream, state=state)
        self._awaited[stream] = max(self._awaited.get(stream, 0), indices[0])

    def join(self, ahead, stream):
        known = self._awaited.get(ahead, 0), self._after.get(ahead, 0), self._after.get(stream, 0)
        self._after[stream] = max(known)

    def beat(self):
        rank, now = self.rank, self._clock()
        for markers in self._markers.values():
            while markers and markers[0][0]:
                _, indices, flag = markers.pop(0)
                if flag:
                    self.change(indices, {flag: True})
                else:
                    self.change(indices, state=view.DONE)
                rank.progress_at = now
        if rank.total_calls != self._count:
            self._moved_at, self._count = now, rank.total_calls
        rank.other_threads = now - self._moved_at < _QUIET_AFTER
        if rank.other_threads:
            self._gpu_wait = None
        else:
            self._read_stacks(now)
        self._ask_flight_recorder(now)
        rank.heartbeat = now

    def _read_stacks(self, now):
        before, self._gpu_wait, written_at = self._gpu_wait, None, self.rank.stacks.at
        if self.synchronizing:
            stream, since = self.synchronizing
            after = self._after.get(stream, 0)
            self._gpu_wait = facts.GpuWait(
                "synchronize", 0, stream, self._count, after, now - since
            )
        has_changed = written_at <= self._moved_at or bool(before) != bool(self._gpu_wait)
        if has_changed or now - written_at > _STACKS_EVERY:
            self.rank.stacks = facts.Stacks(now, gpu_wait=self._gpu_wait)

    def _ask_flight_recorder(self, now):
        is_still = now - self.rank.progress_at >= _QUIET_AFTER
        is_due = is_still and (self._gpu_wait or any(self._markers.values()))
        running = set()
        for indices, is_running in self._sends if is_due else ():
            call = self.rank.calls[indices[0] - 1]
            is_unseen = call.state != view.DONE and call.gpu.has_begun and not call.gpu.holds_stream
            running.update(indices if is_unseen and is_running() else ())
        for index in running ^ self._running:
            self.change([index], {"is_running": index in running})
        if self._running - running:
            self.rank.progress_at = now
        self._running = running

    def exit(self):
        self.beat()
        self.rank.status = copy.copy(self.rank.status)
        self.rank.exits(ago=records.NOW - self._clock())
        self.look()
