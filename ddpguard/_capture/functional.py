"""Sees functional collectives, by which DTensor and compiled code bypass ProcessGroup."""

from __future__ import annotations

import sys
import threading
import warnings
from types import FrameType
from typing import Any

from ddpguard._capture import collectives, completion, groups, signatures, torch_access
from ddpguard._capture.failsafe import CALLS
from ddpguard._capture.guard import guard
from ddpguard._capture.recorder import Ticket
from ddpguard._record import facts, view

_OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
_MOST_UNAWAITED = 4096

_unawaited: dict[int, Ticket] = {}  # by the storage of the result, as torch itself keeps them
_libraries: list[Any] = []


@CALLS
def _begin(op: str | None, arguments: dict[str, Any], frame: FrameType) -> Ticket | None:
    recorder = guard.recorder
    if recorder is None or threading.get_ident() in collectives.muted:
        return None
    try:
        group = torch_access.resolve_group(arguments["group_name"])
    except (RuntimeError, ValueError):  # torch is about to raise the same
        return None
    state = groups.state_of(recorder, group)
    if state is None:
        return None
    if op is None:
        guard.mark_opaque(facts.message_family(state.name))
        return None
    tensors = signatures.flatten(arguments.get("input", arguments.get("inputs")))
    stream = state.stream(tensors[0].device.type) if tensors else None
    if stream is None or groups.is_written_in_python(group):
        return None
    backend = stream.channel.backend
    if signatures.is_discarded(op, tensors, backend):
        return None
    times = state.size if op == "all_gather" else 1
    encoded = signatures.of_tensors(
        op, tensors, arguments.get("reduce_op"), arguments.get("src"), backend, times
    )
    return collectives.begin(state, stream, encoded, tensors[0].device, frame)


@CALLS
def _issued(ticket: Ticket, result: Any) -> None:
    ticket.mark(view.OPEN)
    if len(_unawaited) > _MOST_UNAWAITED:
        _unawaited.clear()
    for tensor in signatures.flatten(result):
        _unawaited[torch_access.storage_identity(tensor)] = ticket


def _collective_kernel(name: str, operator: Any) -> Any:
    op = next((op for op in _OPS if name.startswith(op)), None)
    names = torch_access.argument_names(operator)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        ticket = _begin(op, {**dict(zip(names, args)), **kwargs}, sys._getframe())
        try:
            result = torch_access.call_native(operator, args, kwargs)
        except BaseException as error:
            completion.fail([ticket] if ticket else [], error, issuing=True)
            raise
        if ticket is not None:
            _issued(ticket, result)
        return result

    return kernel


@CALLS
def _begin_wait(tensor: Any, frame: FrameType) -> Ticket | None:
    ticket = _unawaited.pop(torch_access.storage_identity(tensor), None) if _unawaited else None
    if ticket is not None:
        collectives.begin_wait([ticket], frame)
    return ticket


def _wait_kernel(operator: Any) -> Any:
    def kernel(tensor: Any) -> Any:
        arguments: Any = (operator, (tensor,), {})
        return completion.call_blocking(
            _begin_wait(tensor, sys._getframe()), torch_access.call_native, arguments, {}
        )

    return kernel


@CALLS
def install() -> None:
    operators = [] if _libraries else list(torch_access.functional_operators())
    if not operators:
        return
    library = torch_access.torch().library.Library(torch_access.FUNCTIONAL, "IMPL")
    _libraries.append(library)
    for name, operator in operators:
        is_wait = name == "wait_tensor"
        kernel = _wait_kernel(operator) if is_wait else _collective_kernel(name, operator)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl(name, kernel, "CPU")
            library.impl(name, kernel, "CUDA")
