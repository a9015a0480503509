"""Writes calls into the ring. This is the hot path: one `begin` for every collective."""

from __future__ import annotations

import dataclasses
import sys
import threading
import time
from types import FrameType
from typing import Any, Tuple

from ddpguard._capture import torch_compat
from ddpguard._capture.core import exceptions
from ddpguard._capture.core.callsites import CallSites
from ddpguard._capture.core.failsafe import Check
from ddpguard._capture.core.state import guard
from ddpguard._model import facts, view
from ddpguard._model.errors import FindingError
from ddpguard._model.training import NewCallOrder
from ddpguard._record import layout
from ddpguard._record.layout import CALL, CALLS_AT, POSITION, POSITIONS_AT, SLOTS, STATES_AT
from ddpguard._record.writer import RecordWriter, encode_signature

_CALL_SIZE = CALL.size
_MOST_SUCCESSIONS, _LANDMARKS_KEPT = 4096, 32
_COUNT, _STEP = layout.COUNT_AT // 8, layout.STEP_AT // 8
_LINES = Check("the recording of each call's line")

Encoded = Tuple[bytes, int, int]  # a signature's text, fingerprint and floating-point elements


def encode(signature: view.Signature, backend: str = "") -> Encoded:
    floats = (signature.elements or 0) if "float" in signature.dtype else 0
    return encode_signature(signature), view.fingerprint(signature.as_sent_by(backend)), floats


class ChannelCursor:
    """This rank's place on one channel."""

    __slots__ = (
        "channel",
        "completes",
        "digest",
        "is_in_doubt",
        "issuer",
        "last_work",
        "number",
        "position",
        "site",
    )

    def __init__(self, channel: facts.Channel, number: int) -> None:
        self.channel, self.number = channel, number
        self.position = self.digest = self.site = 0
        self.issuer = 0  # the thread that is handing a call to the backend
        self.last_work: Any = None  # only on a queued backend without CUDA
        self.completes = False  # such a backend has been seen to report the end of a call
        self.is_in_doubt = False  # a call failed as it was issued, and may have taken no position


class CallHandle:
    """One recorded call."""

    __slots__ = (
        "at",
        "device",
        "digest",
        "index",
        "lane",
        "position",
        "recorder",
        "started",
        "state_at",
        "stream",
        "thread",
        "uncertain",
    )

    def __init__(
        self,
        recorder: Recorder,
        stream: ChannelCursor,
        index: int,
        digest: int,
        at: float,
        thread: int,
    ) -> None:
        self.recorder = recorder
        self.stream = stream
        self.index = index
        self.digest = digest
        self.at = at
        self.thread = thread
        self.position = stream.position
        self.state_at = STATES_AT + index % SLOTS
        self.device = -1  # its CUDA device on a queued backend
        self.lane = 0  # the CUDA stream that was current when it was issued
        self.started: Any = None  # a CUDA event, while waits are being timed
        self.uncertain = False  # it may complete without every member

    def mark(self, state: int) -> None:
        recorder = self.recorder
        if recorder.count - self.index < SLOTS:
            recorder.ring[self.state_at] = state

    @property
    def state(self) -> int:
        recorder = self.recorder
        is_kept = recorder.count - self.index < SLOTS
        return recorder.ring[self.state_at] if is_kept else view.DONE

    def block_in(self, frame_id: int) -> None:
        """Note the frame that waits for it, so that the watcher can tell when the wait is left."""
        self.recorder.waiting_frames[self.index % SLOTS] = frame_id

    def clear_flags(self, flags: int) -> None:
        if self.recorder.count - self.index < SLOTS:
            at = CALLS_AT + self.index % SLOTS * _CALL_SIZE + layout.FLAGS_OFFSET
            self.recorder.ring[at] &= ~flags

    def await_in(self, lane: int, state: int, flags: int = 0) -> None:
        recorder, slot = self.recorder, self.index % SLOTS
        if recorder.count - self.index < SLOTS:
            start, ring = CALLS_AT + slot * _CALL_SIZE, recorder.ring
            self.at = time.monotonic()
            ring[start : start + 24] = layout.WAIT.pack(self.at, recorder.count, lane)
            if flags:
                ring[start + layout.FLAGS_OFFSET] |= flags
            ring[STATES_AT + slot] = state

    def withdraw(self) -> None:
        """The call never reached the backend, so it gives its position back."""
        stream = self.stream
        self.mark(view.REJECTED)
        with self.recorder.lock:
            if stream.position != self.position:
                guard.mark_incomplete(stream.channel.channel_group)
                return
            stream.position, stream.digest = self.position - 1, self.digest
            at = POSITIONS_AT + stream.number * POSITION.size
            self.recorder.ring[at : at + 8] = layout.U64.pack(stream.position)


class Recorder:
    """Any thread may call its methods."""

    def __init__(self, writer: RecordWriter, identity: facts.Identity, attempt: str) -> None:
        self.writer, self.ring = writer, writer.ring
        self.identity, self.attempt = identity, attempt
        self.key = ""
        self.sites = CallSites(writer)
        self.lock = threading.RLock()  # a signal handler may make a call of its own
        self.count = 0
        self.step, self.epoch = 0, -1
        self.forwards: dict[int, int] = {}  # by reducer; the highest count is the step
        self.adapter_counts = False  # a framework says what the step is
        self.flags = 0  # given to every call
        self.latest: CallHandle | None = None
        self.waiting_frames = [0] * SLOTS  # for each blocked call, the id of its wrapper's frame
        self.groups: dict[int, Any] = {}
        self.floats = 0  # in all of the script's own calls
        self.waited = 0.0  # seconds that the training thread has been held in calls
        self.spans: list[tuple[Any, Any]] | None = None  # the same on a GPU, as pairs of events
        self.landmarks: tuple[NewCallOrder, ...] = ()
        self.new_order_count = 0
        self._successions: set[int] = set()
        self._streams: dict[str, ChannelCursor] = {}
        self.words = memoryview(self.ring).cast("Q")
        self.main_threads = {threading.main_thread().ident, threading.get_ident()}
        self._handled = 0
        self._last_value = id(getattr(sys, "last_value", None))

    def stream(self, channel: facts.Channel) -> ChannelCursor | None:
        """None if the record has no room for another channel."""
        with self.lock:
            if channel.key not in self._streams:
                number = len(self._streams) + 1
                note = facts.NotesEntry(number, channel=channel)
                if number >= layout.MOST_CHANNELS or not self.writer.note(note):
                    guard.mark_incomplete(channel.channel_group)
                    return None
                self._streams[channel.key] = ChannelCursor(channel, number)
            return self._streams[channel.key]

    def close(self) -> None:
        """Drop what refers back to this object, so that its map goes without waiting for `gc`."""
        self.latest = None
        self.groups.clear()
        self.writer.close()

    def set_step(self, step: int) -> None:
        self.words[_STEP] = self.step = step

    def count_step(self, counter: int) -> None:
        if not self.adapter_counts:
            self.forwards[counter] = count = self.forwards.get(counter, 0) + 1
            if count > self.step:
                self.words[_STEP] = self.step = count

    def begin(
        self,
        stream: ChannelCursor,
        encoded: Encoded,
        site: int,
        lane: int = 0,
        flags: int = 0,
        frame_id: int = 0,
    ) -> CallHandle:
        """Record a call as blocked, before it is made.

        Raises FindingError if the job is being stopped.
        """
        error = sys.exc_info()[1]
        if error is not None or id(sys.__dict__.get("last_value")) != self._last_value:
            flags |= self._note_exception(error)
        elif guard.verdict is not None and threading.get_ident() in self.main_threads:
            raise FindingError(guard.verdict)
        thread = threading.get_ident()
        if thread not in self.main_threads and not (
            self.flags & view.IN_BACKWARD or torch_compat.autograd.current_task() != -1
        ):
            flags |= view.SIDE_THREAD
        text, fingerprint, floats = encoded
        self.floats += floats
        ring, now = self.ring, time.monotonic()
        with self.lock:
            index = self.count + 1
            digest = stream.digest
            stream.position = position = stream.position + 1
            stream.digest = view.extend_digest(digest, fingerprint)
            slot = index % SLOTS
            start = CALLS_AT + slot * _CALL_SIZE
            ring[start : start + _CALL_SIZE] = CALL.pack(
                now,
                index,
                lane or thread,
                index,
                stream.number,
                site,
                position,
                digest,
                self.step,
                self.epoch,
                flags | self.flags,
                text,
            )
            self.waiting_frames[slot] = frame_id
            ring[STATES_AT + slot] = view.BLOCKED
            succession, stream.site = stream.site << 32 | site, site
            if succession not in self._successions:
                self._note_landmark(succession, stream)
            at = POSITIONS_AT + stream.number * 16
            ring[at : at + 16] = POSITION.pack(position, index)
            self.words[_COUNT] = self.count = index
            handle = self.latest = CallHandle(self, stream, index, digest, now, thread)
        if stream.is_in_doubt:
            guard.mark_incomplete(stream.channel.channel_group)
        if guard.status.exit is not None:  # a late exit handler is still making calls
            guard.status.exit = None
            guard.publish_status()
        return handle

    def _note_landmark(self, succession: int, stream: ChannelCursor) -> None:
        """The monitor reads only the latest calls, but calls can be crossed only at a new order."""
        if len(self._successions) < _MOST_SUCCESSIONS:
            self._successions.add(succession)
            if stream.channel.target is None:
                landmark = NewCallOrder(stream.channel.key, stream.position)
                self.landmarks = (*self.landmarks[1 - _LANDMARKS_KEPT :], landmark)
                self.new_order_count += 1

    def count_wait(self, handle: CallHandle) -> None:
        """A listener's thread may wait all the time, and a GPU's backward pass has its own."""
        if threading.get_ident() in self.main_threads or self.flags & view.IN_BACKWARD:
            self.waited += time.monotonic() - handle.at

    def site(self, frame: FrameType | None) -> int:
        """Return the number of the call chain that ends in `frame`, or 0 if it is unknown."""
        try:
            return self.sites.number(frame) if _LINES.is_on else 0
        except Exception as error:
            _LINES.fail(error)
            return 0

    def slots_in(self, state: int) -> list[int]:
        found, at = [], STATES_AT - 1
        while (at := self.ring.find(bytes([state]), at + 1, CALLS_AT)) >= 0:
            found.append(at - STATES_AT)
        return found

    def give_up(self, slot: int) -> None:
        """Stop counting a call as a wait, since nothing will tell of its end."""
        self.ring[STATES_AT + slot] = view.OPEN

    def set_timeout(self, stream: ChannelCursor, timeout: float | None) -> None:
        if timeout not in (None, stream.channel.timeout):
            stream.channel = dataclasses.replace(stream.channel, timeout=timeout)
            self.writer.note(facts.NotesEntry(stream.number, channel=stream.channel))

    def _note_exception(self, error: BaseException | None) -> int:
        ending = exceptions.that_ended_the_script()
        if ending is None:
            self._last_value = id(getattr(sys, "last_value", None))
        error = ending or error
        if error is None or isinstance(error, exceptions.CONTROL_FLOW):
            return 0
        identity = hash((id(error), type(error), id(error.__traceback__), self.step))
        if identity != self._handled:
            self._handled = identity
            guard.status.handling = exceptions.describe(error)
            guard.publish_status()
        return view.HANDLING
