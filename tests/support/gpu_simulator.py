"""Runs a program as CUDA, NCCL and torch would.

Each host, stream and communicator is a lane: a queue of steps, each of which returns whether it
has ended. Time passes only while no lane can move.
"""

import collections

from ddpguard._model import view
from support import gpu_programs as programs
from support import records
from support.gpu_recorder import THREAD, Recorder

_TICK, _SETTLED_AFTER, _WATCHED_FOR = 0.2, 2.6, 100.0


class Simulation:
    """One run to its end. From the `cut_after`-th kernel on, NCCL moves no data."""

    def __init__(self, rng, program, cut_after=programs.FOREVER):
        self.program, self.now, self.kernels_left = program, records.NOW, cut_after
        self.has_disagreed = False  # two ranks met in different calls
        self.lanes = collections.defaultdict(collections.deque)
        self.moments = []  # the ranks as they were at one time
        self._rng, self._arrivals, self._alarms = rng, {}, set()
        self.hosts = [Host(self, number) for number in range(program.size)]
        self._run()

    @property
    def has_finished(self):
        return all(host.has_exited for host in self.hosts)

    def after(self, seconds, since):
        self._alarms.add(since + seconds)
        return self.now >= since + seconds

    def arrive(self, place, number, what=None):
        there = self._arrivals.setdefault(place, {})
        self.has_disagreed |= any(other != what for other, _ in there.values())
        there[number] = what, self.now

    def have_met(self, place, needed, what=None, seconds=0.0):
        there = self._arrivals[place]
        if any(number not in there or there[number][0] != what for number in needed):
            return False
        return self.after(seconds, max(there[number][1] for number in needed))

    def _move(self):
        lanes, has_moved = [lane for lane in self.lanes.values() if lane], False
        self._rng.shuffle(lanes)
        for lane in lanes:
            if lane[0]():
                lane.popleft()
                has_moved = True
        host = self._rng.choice(self.hosts)
        if has_moved and not host.has_exited and self._rng.random() < 0.1:
            host.recorder.beat()
        return has_moved

    def _pass(self, seconds, share_of_beats):
        self.now += seconds
        for host in self.hosts:
            if not host.has_exited and self._rng.random() < share_of_beats:
                host.recorder.beat()
            host.recorder.look()
        self.moments.append([host.recorder.views[-1] for host in self.hosts])

    def _run(self):
        moved_at = self.now
        while not self.has_finished:
            while self._move():
                moved_at = self.now
            alarm = min((at for at in self._alarms if at > self.now), default=programs.FOREVER)
            if self.now - moved_at < _SETTLED_AFTER:
                self._pass(_TICK, 0.85)
            elif alarm < programs.FOREVER:
                self._pass(max(_TICK, alarm - self.now), 1.0)
                moved_at = self.now
            else:
                self._pass(_WATCHED_FOR, 1.0)
                return


class Host:
    """One rank. Its script is a generator of the conditions that it waits for."""

    def __init__(self, job, number):
        self._job, self._program, self._number = job, job.program, number
        self.recorder, self.has_exited = Recorder(number, job.program.size, lambda: job.now), False
        self.waits_unseen = False
        self._built, self._works, self._lanes = set(), {}, {}
        self._script = self._follow([*job.program.ranks[number], programs.Synchronize(0)])
        self._resume()

    def _resume(self):
        condition = next(self._script, None)
        if condition:
            self._job.lanes[self._number].extend([condition, self._resume])
            self.recorder.look()
        return True

    def _follow(self, code):
        for instruction in code:
            yield from getattr(self, f"_{type(instruction).__name__.lower()}")(*instruction) or ()
        self.recorder.exit()
        self.has_exited = True

    def _enqueue(self, lane, *steps):
        """Queue steps on the GPU, and return the condition that all of them have ended."""
        ended = []
        self._lanes[lane] = True
        self._job.lanes[self._number, lane].extend([*steps, lambda: ended.append(True) or True])
        return lambda: bool(ended)

    def _mark(self, stream, indices, flag):
        return self._enqueue(stream, self.recorder.mark(stream, indices, flag))

    def _sleep(self, seconds):
        since = self._job.now
        yield lambda: self._job.after(seconds, since)

    def _compute(self, stream, seconds):
        began = []
        self._enqueue(
            stream,
            lambda: began.append(self._job.now) or True,
            lambda: self._job.after(seconds, began[0]),
        )

    def _join(self, ahead, stream, is_seen):
        self._enqueue(stream, self._enqueue(ahead))
        if is_seen:
            self.recorder.join(ahead, stream)

    def _synchronize(self, stream, is_seen):
        self.recorder.synchronizing = (stream, self._job.now) if is_seen else None
        self.waits_unseen = not is_seen
        yield from [self._enqueue(lane) for lane in ([stream] if stream else list(self._lanes))]
        self.recorder.synchronizing, self.waits_unseen = None, False

    def _meet(self, meetings, seconds):
        for place, _ in meetings:
            self._job.arrive(place, self._number)
        yield lambda: all(self._job.have_met(*each, seconds=seconds) for each in meetings)

    def _on_host(self, channel, signature, seconds):
        index = self.recorder.begin(channel, signature)
        place = channel.key, self.recorder.rank.calls[-1].position
        yield from self._meet([(place, channel.members)], seconds)
        self.recorder.change([index], state=view.DONE)

    def _split(self, parent):
        channel = records.splits(parent.members, parent.name)
        yield from self._on_host(channel, view.Signature(view.NEW_GROUP), self._program.slowness)

    def _issue(self, group, parts, stream, work, is_batch):
        if group.backend == "gloo":
            yield from self._on_host(records.channel(group.members, group.name), parts[0][0], 0.0)
            return
        recorder, indices = self.recorder, []
        batch = recorder.rank.total_calls + 1 if is_batch else 0
        is_barrier = parts[0][0].op == "barrier"
        for signature, peer in parts:
            channel = records.communicator(group.members, group.name, self._program.is_eager)
            if peer is not None:
                ends = (self._number, peer) if signature.op == "send" else (peer, self._number)
                channel = records.messages(channel, *ends, is_batched=is_batch)
            indices.append(recorder.begin(channel, signature, stream, batch, is_barrier))
            if not is_batch:
                is_reached = self._mark(stream, indices, "has_begun")
            yield from self._build(channel, group.members if peer is None or is_batch else ends)
            if is_batch:
                recorder.mark_open(indices[-1:])
        if is_batch:
            is_reached = self._mark(stream, indices, "has_begun")
            closed = {"is_in_open_batch": False, "holds_stream": True}
            recorder.change(indices, closed, state=view.BLOCKED)
        calls = [recorder.rank.calls[index - 1] for index in indices]
        yield from self._connect(calls)
        has_ended = self._enqueue(channel.communicator, is_reached, *self._kernel(calls))
        if work:
            sends = is_batch or signature.op == "send"
            recorder.mark_open(indices, (lambda: not has_ended()) if sends else None)
            self._works[work] = indices, has_ended
            return
        is_over = self._enqueue(stream, has_ended)
        if is_barrier:
            yield is_over
        recorder.await_in(stream, indices, view.QUEUED)
        self._mark(stream, indices, None)

    def _await(self, work, stream):
        indices, has_ended = self._works[work]
        self.recorder.await_in(THREAD, indices, view.BLOCKED)
        self._mark(stream, indices, "holds_stream")
        self._enqueue(stream, has_ended)
        yield lambda: True
        self.recorder.await_in(stream, indices, view.QUEUED)
        self._mark(stream, indices, None)

    def _build(self, channel, members):
        if not channel.eager and channel.communicator not in self._built:
            self._built.add(channel.communicator)
            yield from self._meet([(channel.communicator, members)], self._program.slowness)

    def _connect(self, calls):
        meetings = [
            (("connect", call.channel.key), _partners(call.channel))
            for call in calls
            if call.position == 1 and (call.channel.target is not None or self._program.connects)
        ]
        yield from self._meet(meetings, self._program.slowness)

    def _kernel(self, calls):
        job, is_cut = self._job, []
        parts = [
            (
                (call.channel.key, call.position),
                self._needs(call),
                call.signature if call.channel.target is None else call.signature.elements,
                self._program.slowness if call.signature.elements == programs.LARGE else 0.0,
            )
            for call in calls
        ]

        def begin():
            job.kernels_left -= 1
            is_cut.append(job.kernels_left < 0)
            for place, _, what, _ in parts:
                job.arrive(place, self._number, what)
            return True

        return begin, lambda: not is_cut[0] and all(job.have_met(*part) for part in parts)

    def _needs(self, call):
        signature, partners, me = call.signature, _partners(call.channel), self._number
        if signature.elements != programs.SMALL or signature.op in ("all_reduce", "recv"):
            return partners
        if signature.op == "send":
            return (me,)
        first = signature.root + (signature.op == "reduce")
        chain = partners[first:] + partners[:first]
        if self._program.relays or (signature.op == "reduce" and me == chain[-1]):
            return chain[: chain.index(me) + 1]
        return (me, chain[0]) if signature.op == "broadcast" else (me,)


def _partners(channel):
    return channel.members if channel.target is None else (channel.source, channel.target)
