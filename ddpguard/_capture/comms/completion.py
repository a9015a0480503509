"""Records what becomes of a call: it returns, or it fails. The calling thread runs all of this."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Sequence

from ddpguard._capture.comms import calls, queues
from ddpguard._capture.core import exceptions
from ddpguard._capture.core.failsafe import CALLS
from ddpguard._capture.core.patching import Args, Function, Kwargs, skipped_by_warnings
from ddpguard._capture.core.recorder import ENDS, CallHandle
from ddpguard._capture.core.state import guard
from ddpguard._capture.torch_types import Work
from ddpguard._model import view
from ddpguard._model.errors import in_place_of
from ddpguard._model.finding import Finding

_COMMUNICATION_FAILED = re.compile(r"NCCL (error|communicator)|socket|connection|broken pipe", re.I)
# torch gives this the type of a backend's failure.
_WRONG_DEVICE = re.compile("not on device passed to init_process_group|but backend constrained to")


def note_return(handles: Sequence[CallHandle], work: Work | None = None) -> None:
    """Record that the host has stopped waiting for these calls."""
    first = handles[0]
    if first.device < 0:
        first.recorder.count_wait(first)
        channel = first.cursor.channel
        if channel.queued and channel.backend != "nccl":  # on NCCL, a call without a GPU blocks
            guard.attempt.part(queues.Queues).follow(handles, work)
            return
    elif not (streams := first.recorder.streams).gpu.is_capturing():
        stream = streams.current(first.device)
        for handle in handles:
            handle.await_in(stream.number, view.QUEUED)
        if first.index > stream.awaited:
            stream.awaited = first.index
        stream.mark(calls.markers(handles, ENDS))
        if first.started is not None:
            calls.end_timing(first)
        return
    for handle in handles:
        handle.mark(view.DONE)


mark_returned = CALLS(note_return)


@CALLS
def _verdict_on_failure(
    handles: Sequence[CallHandle], error: Exception, issuing: bool
) -> Finding | None:
    if issuing and _is_refusal(error):
        for handle in reversed(handles):
            handle.withdraw()
        return None
    for handle in handles:
        handle.mark(view.FAILED)
        handle.cursor.is_in_doubt |= issuing
    if not exceptions.device_error(error):
        exceptions.mark_from_backend(error)
    status = guard.attempt.status
    status.update(failure=exceptions.describe_alone(error))
    return guard.ask_for_verdict() or status.error or status.suspicion


def _is_refusal(error: Exception) -> bool:
    """Return whether the fault is this rank's own, as opposed to a failure to communicate."""
    if exceptions.device_error(error) or _WRONG_DEVICE.search(str(error)):
        return True
    if any(kind.__name__ == "DistError" for kind in type(error).__mro__):
        return False
    # Old torch has only RuntimeError for both.
    return not isinstance(error, RuntimeError) or not _COMMUNICATION_FAILED.search(str(error))


@CALLS
def _mark_interrupted(handles: Sequence[CallHandle], issuing: bool) -> None:
    """Give up on calls that a signal's exception cut short, just before or after the backend."""
    for handle in handles:
        handle.mark(view.OPEN)
        if issuing:
            guard.mark_incomplete(handle.cursor.channel.channel_group)


def fail(handles: Sequence[CallHandle], error: BaseException, issuing: bool = False) -> None:
    """Record a failed call, and raise FindingError if the guard knows why it failed.

    Call it in the `except` block. It blocks until the monitor has given its verdict.
    """
    if not isinstance(error, Exception) or exceptions.came_from_signal_handler(error):
        _mark_interrupted(handles, issuing)
        return
    finding = _verdict_on_failure(handles, error, issuing)
    if finding is not None:
        typed = error
        with contextlib.suppress(Exception):
            typed = in_place_of(error, finding)
        raise typed.with_traceback(error.__traceback__) from None


@skipped_by_warnings
def call_blocking(
    handle: CallHandle | None,
    original: Function,
    args: Args,
    kwargs: Kwargs,
    may_refuse: bool = False,
) -> Any:
    """Call a function that communicates and waits inside torch.

    With `may_refuse`, a RuntimeError may also mean that torch turned down the arguments.
    """
    if handle is None:
        return original(*args, **kwargs)
    try:
        result = original(*args, **kwargs)
    except BaseException as error:
        fail([handle], error, issuing=may_refuse or not isinstance(error, RuntimeError))
        raise
    mark_returned([handle])
    return result
