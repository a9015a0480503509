"""Tells whether a job is lost after a fault, or whether its script may yet recover.

Scripts catch a timeout or a lost peer, and then retry, regroup or restart in the same process.
So a fault is an error only once the job has failed of it, or stays stuck.
"""

from __future__ import annotations

import enum
from typing import Sequence

from ddpguard._diagnose import wording
from ddpguard._diagnose.analysis import endings
from ddpguard._diagnose.analysis.order import partners
from ddpguard._diagnose.analysis.waits import Wait, Waits
from ddpguard._diagnose.verdict import Verdict
from ddpguard._model import facts, view
from ddpguard._model.view import RECOVERY_TAKES, Call, Job, Rank

_LINGERING = 600.0  # after an exception, a thread or exit handler may be saving something
_TIMEOUT_IS_LATE_BY, _WATCHDOG_IS_LATE_BY = 10.0, 75.0  # NCCL's first waits a minute for its dump
_FAILS_AFTER_DEATH, _FAILS_AFTER_LEAVING = 2.0, 5.0  # a call whose peer has closed its sockets
_RETRIES_IN_VAIN = 5
# With one of these, NCCL's watchdog leaves a failure to the script.
_HANDLES_NCCL_ERRORS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": ("0", "2"),
    "TORCH_NCCL_BLOCKING_WAIT": ("1",),
    "TORCH_NCCL_USE_COMM_NONBLOCKING": ("1",),
}


class Outlook(enum.Enum):
    LOST = enum.auto()
    OPEN = enum.auto()
    RECOVERED = enum.auto()


def outlook(waits: Waits, verdict: Verdict) -> Outlook:
    if verdict.lost:
        return _after_loss(waits, verdict.lost)
    if verdict.setting_up:
        return _in_setup(verdict.setting_up)
    return _in_calls(waits, verdict.calls)


def _is_over(rank: Rank) -> bool:
    return rank.process == view.GONE or bool(rank.status.exit) or _has_set_up_again(rank)


def _has_set_up_again(rank: Rank) -> bool:
    return rank.status.phase == facts.CLOSED


def _has_failed(rank: Rank) -> bool:
    return endings.has_failed(rank) and not _has_set_up_again(rank)


def has_regrouped(job: Job) -> bool:
    """Return whether some rank has caught a failed call, and has then set up a new group."""
    return any(_has_set_up_again(rank) and rank.status.failure for rank in job.by_rank.values())


def _ends_soon(limit: float | None, waited: float, late_by: float = _TIMEOUT_IS_LATE_BY) -> bool:
    return limit is not None and limit - RECOVERY_TAKES <= waited <= limit + late_by


def _times_out_soon(wait_seconds: float, call: Call) -> bool:
    late_by = _WATCHDOG_IS_LATE_BY if call.channel.queued else _TIMEOUT_IS_LATE_BY
    own = RECOVERY_TAKES if call.flags & view.SHORT_TIMEOUT else None
    return _ends_soon(own, wait_seconds) or _ends_soon(call.channel.timeout, wait_seconds, late_by)


def _is_handling_a_failure(waits: Waits, rank: Rank) -> bool:
    """Return whether it has caught a failed call, and so may soon close its connections."""
    has_failure = any(call.state in (view.FAILED, view.CAUGHT) for call in rank.calls)
    is_free = rank.process == view.RUNNING and rank.rank not in waits.by_rank
    is_recent = rank.status.failure and rank.now - rank.status.failure.at < RECOVERY_TAKES
    return has_failure and is_free and bool(is_recent) and not _has_failed(rank)


def _in_calls(waits: Waits, calls: Sequence[tuple[Rank, Call]]) -> Outlook:
    """Judge a fault that lies in calls, such as a mismatch or a deadlock."""
    waiting = [(r, call) for r, call in calls if call.state in (view.BLOCKED, view.QUEUED)]
    failing = [rank for rank, call in calls if call.state == view.FAILED]
    if not waiting and not failing:
        is_caught = any(call.state == view.CAUGHT for _, call in calls)
        return Outlook.RECOVERED if is_caught else Outlook.LOST  # or its results are wrong
    if any(_has_failed(rank) for rank, _ in calls):
        return Outlook.LOST
    if not waiting:
        return Outlook.RECOVERED if all(map(_is_over, failing)) else Outlook.OPEN
    may_end = any(
        not _is_over(rank) and _times_out_soon(rank.since(max(call.at, rank.progress_at)), call)
        for rank, call in waiting
    )
    may_end = may_end or any(_is_handling_a_failure(waits, rank) for rank, _ in calls)
    return Outlook.OPEN if may_end else Outlook.LOST


def _setup_times_out_soon(rank: Rank) -> bool:
    asked = rank.status.rendezvous
    # torch waits once for the store, and once more for the other ranks.
    return asked is not None and _ends_soon(asked.timeout, rank.since(asked.at), RECOVERY_TAKES)


def _in_setup(ranks: Sequence[Rank]) -> Outlook:
    if any(map(_has_failed, ranks)):
        return Outlook.LOST
    if any(map(_has_set_up_again, ranks)):
        return Outlook.RECOVERED
    if all(map(_is_over, ranks)):
        gave_up = any(rank.status.rendezvous and rank.status.rendezvous.failure for rank in ranks)
        return Outlook.RECOVERED if gave_up else Outlook.LOST
    return Outlook.OPEN if any(map(_setup_times_out_soon, ranks)) else Outlook.LOST


def _lost_at(rank: Rank) -> float:
    status = rank.status
    moments = [fact.at for fact in (status.uncaught, status.leaving, status.exit) if fact]
    return min([*moments, endings.died_at(rank) if rank.death else rank.heartbeat])


def _ends_its_agent(rank: Rank) -> bool:
    """torchrun answers one failed rank by ending all on its host."""
    return _has_failed(rank) and "TORCHELASTIC_RUN_ID" in rank.identity.environ


def _has_own_fault(rank: Rank) -> bool:
    """Return whether the rank has failed, and not as an effect of another's end."""
    raised = endings.fatal_exception(rank)
    if raised is not None:
        return not endings.is_effect(raised)
    if endings.was_killed(rank):
        return endings.died_by_itself(rank)
    return _has_failed(rank) and rank.status.failure is None


def _after_loss(waits: Waits, lost: Sequence[Rank]) -> Outlook:
    job = waits.job
    if any(map(_ends_its_agent, lost)) or is_stuck(waits, lost):
        return Outlook.LOST
    others = [r for r in job.by_rank.values() if r not in lost and not _has_own_fault(r)]
    if has_regrouped(job):
        is_waiting = any(wait.call.state != view.FAILED for wait in hurt(waits, lost, True))
        return Outlook.OPEN if is_waiting else Outlook.RECOVERED
    if not others or any(map(_has_failed, others)):
        return Outlook.LOST
    if not all(map(_is_over, others)):
        return Outlook.OPEN
    since = min(map(_lost_at, lost))
    went_on = any(
        _has_set_up_again(rank)
        or (rank.status.failure and rank.status.failure.at > since - _FAILS_AFTER_DEATH)
        or any(call.state == view.DONE and call.at > since for call in rank.calls)
        for rank in others
    )
    return Outlook.RECOVERED if went_on else Outlook.LOST


def ranks_that_count(waits: Waits) -> list[Rank]:
    """Return the ranks, less those whose loss the others have caught and gone on without."""
    ranks = list(waits.job.by_rank.values())
    caught_at = [
        rank.status.failure.at
        for rank in ranks
        if rank.status.failure and any(call.state == view.CAUGHT for call in rank.calls)
    ]
    if not caught_at:
        return ranks
    effects = [_lost_at(rank) for rank in ranks if _has_failed(rank) and not _has_own_fault(rank)]
    old = [
        rank
        for rank in ranks
        if rank.process == view.GONE
        and not _ends_its_agent(rank)
        and _lost_at(rank) - _FAILS_AFTER_DEATH <= max(caught_at)
        and not hurt(waits, [rank], spared=True)
        and not any(call.state == view.CAUGHT for call in rank.calls)
    ]
    rest = [rank for rank in ranks if rank not in old]
    fell_soon = any(max(caught_at) < moment < max(caught_at) + RECOVERY_TAKES for moment in effects)
    return ranks if fell_soon and not any(map(_has_own_fault, rest)) else rest


def hurt(waits: Waits, lost: Sequence[Rank], spared: bool = False) -> list[Wait]:
    """Return the calls of other ranks that need the lost ones.

    With `spared`, it leaves out the waits of ranks that have since been killed.
    """
    numbers = set(wording.numbers(lost))
    needs: dict[str, bool] = {}
    found = []
    for wait in [*waits.failed, *waits.all]:
        key = wait.call.channel.key
        if key not in needs:
            needs[key] = not numbers.isdisjoint(partners(wait.call))
        is_live = wait.call.state == view.FAILED or wait.rank.process != view.GONE
        if needs[key] and wait.rank.rank not in numbers and (is_live or not spared):
            found.append(wait)
    return found


def _may_abort(wait: Wait) -> bool:
    """Return whether the rank could give up a queued call, which never fails by itself."""
    environ = wait.rank.identity.environ
    is_opted_in = any(environ.get(name) in values for name, values in _HANDLES_NCCL_ERRORS.items())
    return wait.call.channel.queued and (wait.rank.other_threads or is_opted_in)


def _is_restarting(rank: Rank) -> bool:
    leaving = rank.status.leaving
    is_handling = leaving is not None and leaving.handling is not None and not _is_over(rank)
    return rank.process == view.RUNNING and (_has_set_up_again(rank) or is_handling)


def _waited_by_all(waits: Waits, wait: Wait, lost: Sequence[Rank]) -> float:
    """Return how long all living members have been in the call. The last to come may fail it."""
    if wait.call.channel.queued and not _may_abort(wait):
        return wait.seconds
    absent = (waits.job.by_rank.get(number) for number in wait.collective.absent)
    busy = (r for r in absent if r and r not in lost and r.rank not in waits.by_rank)
    if any(rank.process == view.RUNNING and not endings.has_left(rank) for rank in busy):
        return 0.0
    return min(other.seconds for other in [wait, *waits.all] if other.collective is wait.collective)


def _has_stuck_call(waits: Waits, lost: Sequence[Rank]) -> bool:
    waiting = [wait for wait in hurt(waits, lost, True) if wait.call.state != view.FAILED]
    if not waiting:
        return False
    ranks = waits.job.by_rank.values()
    is_recovering = any(_is_restarting(r) or _is_handling_a_failure(waits, r) for r in ranks)
    are_gone = all(rank.process == view.GONE for rank in lost)
    usual = _FAILS_AFTER_DEATH if are_gone else _FAILS_AFTER_LEAVING
    doomed_hosts = {rank.identity.host for rank in lost if _ends_its_agent(rank)}
    since = min(map(_lost_at, lost))
    for wait in waiting:
        if wait.rank.identity.host in doomed_hosts and wait.seconds >= 0.3:
            return True
        patience = RECOVERY_TAKES if is_recovering or _may_abort(wait) else usual
        is_overdue = min(_waited_by_all(waits, wait, lost), wait.rank.since(since)) >= patience
        if is_overdue and not _times_out_soon(wait.seconds, wait.call):
            return True
    return False


def is_stuck(waits: Waits, lost: Sequence[Rank]) -> bool:
    """Return whether, without the lost ranks, the job will neither end nor recover by itself."""
    if _has_stuck_call(waits, lost):
        return True
    job = waits.job
    may_come = set(job.starting) & set(wording.numbers(lost))  # the lost one was only a helper
    since = min(map(_lost_at, lost), default=0.0)
    limit = job.settings.timeout or float("inf")
    for rank in job.by_rank.values():
        if rank.process == view.GONE:
            continue
        status, asked = rank.status, rank.status.rendezvous
        is_setting_up = status.phase == facts.SETUP and rank not in lost and not may_come
        is_waiting = is_setting_up and asked and not asked.failure and rank.since(asked.at) >= 1
        if is_waiting and not _setup_times_out_soon(rank):
            return True
        lingered = rank.since(status.uncaught.at) if status.uncaught and not status.exit else 0.0
        if lingered >= min(_LINGERING, limit):
            return True
        failed_at = [call.at for call in rank.calls if call.state == view.FAILED]
        retried = max(failed_at) - since if len(failed_at) >= _RETRIES_IN_VAIN else 0.0
        if retried >= min(RECOVERY_TAKES, limit):
            return True
    return False
