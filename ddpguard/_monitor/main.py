"""The monitor's loop."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from ddpguard._diagnose import disagreements, endings, engine, whereabouts
from ddpguard._diagnose.verdict import Verdict
from ddpguard._diagnose.waits import waited_calls
from ddpguard._errors import RunFolderError
from ddpguard._monitor import stopping, surroundings
from ddpguard._monitor.announcer import Announcer
from ddpguard._monitor.member import Member
from ddpguard._record import events, facts, layout, processes, sidecar, view
from ddpguard._record.reader import RECENT_CALLS, record_stems

_POLL, _LOOK_EVERY, _IDLE_LOOK_EVERY = 0.05, 0.25, 1.0
_SUSPENDED_AFTER = 2.0
_LONGEST_HOLD = 4.0  # of a rank that has asked for a verdict which is not ripe
_CALLBACK_PATIENCE, _RAISING_PATIENCE = 30.0, 2.0


class Monitor:
    def __init__(self, attempt: str) -> None:
        self._attempt = attempt
        self._announcer = Announcer(attempt)
        self._surroundings = surroundings.Surroundings()
        self._members: dict[str, Member] = {}
        self._unreadable: set[str] = set()
        self._looked_at = self._polled_at = self._moved_at = time.monotonic()
        self._totals: list[int] = []
        self._deep_totals: list[int] = []
        self._asked_at: float | None = None
        self._is_urgent = True
        self._is_done = False
        self._hopeless: set[str] = set()  # channels on which even a deep look found no cause

    def run(self) -> None:
        while not self._is_done:
            now = time.monotonic()
            if now - self._polled_at > _SUSPENDED_AFTER:
                for member in self._members.values():
                    member.resumed_at = now
            has_news = self._admit() | self._notice_ends(now)
            tickets = {
                member: ticket for member in self._members.values() if (ticket := member.ticket)
            }
            if has_news or tickets or self._is_urgent or now - self._looked_at >= self._period():
                self._looked_at = now
                self._step(tickets)
            self._polled_at = time.monotonic()
            time.sleep(_POLL)

    def _period(self) -> float:
        """While every rank is moving, only a silent mismatch could be found; that can wait."""
        totals = [member.reader.get(layout.COUNT_AT) for member in self._members.values()]
        if totals != self._totals:
            self._totals, self._moved_at = totals, time.monotonic()
        return _IDLE_LOOK_EVERY if time.monotonic() - self._moved_at < 0.1 else _LOOK_EVERY

    def _admit(self) -> bool:
        known = len(self._members)
        with contextlib.suppress(OSError):  # the folder may be gone; open records still work
            for stem in set(record_stems(self._attempt)) - set(self._members) - self._unreadable:
                try:
                    member = self._members[stem] = Member(stem)
                    member.end = self._announcer.ends.get(member.process.pid)
                except RunFolderError:
                    self._unreadable.add(stem)
        return len(self._members) > known

    def _notice_ends(self, now: float) -> bool:
        ends = [end for member in self._members.values() if (end := member.notice_end(now))]
        for end in ends:
            self._announcer.emit(end)
        return bool(ends)

    def _look(self, depth: int) -> view.Job:
        ranks = []
        for stem, member in sorted(self._members.items()):
            try:
                ranks.append(member.look(depth))
            except RunFolderError:
                self._unreadable.add(stem)
                del self._members[stem]
        job = view.job_of(ranks, self._announcer.is_interrupted)
        job.shm_free = surroundings.free_shared_memory()
        return job

    def _needs_depth(self, job: view.Job) -> bool:
        """The call on which the ranks parted may be further back than the latest few."""
        totals = [rank.total_calls for rank in job.ranks]
        if max(totals, default=0) <= RECENT_CALLS or self._announcer.error is not None:
            return False
        parted = set(disagreements.out_of_step(job)) - self._hopeless
        is_still = any(r.since(c.at) > 0.2 for r in job.ranks for c in waited_calls(r))
        is_uneven = (is_still or job.over) and max(totals) - min(totals) > RECENT_CALLS // 2
        return bool(parted) or (is_uneven and (totals != self._deep_totals or self._is_urgent))

    def _step(self, tickets: dict[Member, int]) -> None:
        announcer = self._announcer
        announcer.catch_up()
        job = self._look(RECENT_CALLS)
        if self._needs_depth(job):
            self._deep_totals = [rank.total_calls for rank in job.ranks]
            job = self._look(layout.SLOTS)
        now = time.monotonic()
        if any(_has_waited(rank) for rank in job.ranks):
            self._surroundings.add_to(job, now)
        verdicts = [] if announcer.was_stopped else engine.diagnose(job)
        fault = next((verdict for verdict in verdicts if verdict.is_error), None)
        if fault is None and any(v.finding.code == "collective-mismatch" for v in verdicts):
            self._hopeless |= set(disagreements.out_of_step(job))
        announcer.log.format = job.settings.log_format
        is_healthy = not any(map(endings.has_failed, job.ranks)) and not job.interrupted
        announcer.announce(verdicts, now, is_healthy)
        self._is_urgent = fault is not None and not fault.ripe
        self._asked_at = (self._asked_at or now) if tickets else None
        if (
            fault is not None
            and fault.ripe
            and fault.stops
            and job.settings.on_error == "stop"
            and not job.over
        ):
            self._stop(fault, tickets)
        elif not self._is_urgent or now - (self._asked_at or now) > _LONGEST_HOLD:
            self._answer(tickets)
        for member in self._members.values():
            member.forget_old_kills()
        if all(
            rank.process == view.GONE or rank.status.phase == facts.CLOSED or rank.status.off
            for rank in job.ranks
        ):
            self._finish(job)

    def _answer(self, tickets: dict[Member, int]) -> None:
        for member, ticket in tickets.items():
            member.reader.put(layout.CHECK_DONE_AT, ticket)

    def _stop(self, fault: Verdict, tickets: dict[Member, int]) -> None:
        finding = self._announcer.error or fault.finding
        self._announcer.emit(events.Event(events.STOPPING, finding=finding))
        members = [m for m in self._members.values() if m.reader.status().phase != facts.CLOSED]
        ranks = [member.process for member in members]
        workers = stopping.descendants(ranks)

        def have_heard() -> bool:
            return all(map(self._has_heard, members))

        stopping.wait_until(have_heard, _CALLBACK_PATIENCE)
        asking = {m: ticket for m in members if (ticket := m.ticket)} or tickets
        self._answer(asking)  # these raise in the script's own thread, and get time to tidy up
        stopping.wait_until(
            lambda: not any(processes.is_alive(m.process) for m in asking), _RAISING_PATIENCE
        )
        stopping.end(ranks)
        stopping.end(workers, grace=1.0)

    def _has_heard(self, member: Member) -> bool:
        pulse = member.reader.pulse()
        can_hear = processes.is_alive(member.process) and time.monotonic() - pulse.heartbeat < 1.0
        delivered = member.reader.get(layout.DELIVERED_AT) >= self._announcer.offset
        return delivered or not (pulse.has_callbacks and can_hear)

    def _finish(self, job: view.Job) -> None:
        if self._is_urgent or self._admit():
            return
        self._is_done = True
        is_cut_short = endings.is_interrupted(job) or any(
            map(endings.was_killed, job.by_rank.values())
        )
        if self._announcer.error is None and is_cut_short:
            for line in whereabouts.describe(job):
                self._announcer.emit(events.Event(events.NOTE, line))


def _has_waited(rank: view.Rank) -> bool:
    asked = rank.status.rendezvous
    if rank.status.phase == facts.SETUP and asked is not None:
        return rank.since(asked.at) > 0.5
    return any(rank.since(call.at) > 0.5 for call in waited_calls(rank))


def main(attempt: str) -> None:
    # A scheduler signals every process of the job, and someone must see how the ranks end.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    try:
        Monitor(attempt).run()
    except Exception as error:
        message = (
            f"ddpguard: the monitor failed; training goes on ({type(error).__name__}: {error})\n"
        )
        os.write(2, message.encode(errors="replace"))
    else:
        with contextlib.suppress(OSError):
            os.unlink(sidecar.lock_path(attempt))
