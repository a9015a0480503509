"""Sees functional collectives, by which DTensor and compiled code bypass ProcessGroup."""

from __future__ import annotations

import sys
import threading
import warnings
from types import FrameType
from typing import Any

from ddpguard._capture import torch_compat
from ddpguard._capture.comms import completion, groups, process_group, signatures
from ddpguard._capture.core.failsafe import CALLS
from ddpguard._capture.core.recorder import CallHandle
from ddpguard._capture.core.state import guard
from ddpguard._model import facts, view

_OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
_MOST_UNAWAITED = 4096

_unawaited: dict[int, CallHandle] = {}  # by the storage of the result, as torch itself keeps them
_libraries: list[Any] = []


@CALLS
def _begin(op: str | None, arguments: dict[str, Any], frame: FrameType) -> CallHandle | None:
    recorder = guard.recorder
    if recorder is None or threading.get_ident() in process_group.muted:
        return None
    try:
        group = torch_compat.resolve_group(arguments["group_name"])
    except (RuntimeError, ValueError):  # torch is about to raise the same
        return None
    state = groups.state_of(recorder, group)
    if state is None:
        return None
    if op is None:
        guard.mark_incomplete(facts.message_channel_group(state.name))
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
    return process_group.begin(state, stream, encoded, tensors[0].device, frame)


@CALLS
def _issued(handle: CallHandle, result: Any) -> None:
    handle.mark(view.OPEN)
    if len(_unawaited) > _MOST_UNAWAITED:
        _unawaited.clear()
    for tensor in signatures.flatten(result):
        _unawaited[torch_compat.storage_identity(tensor)] = handle


def _collective_kernel(name: str, operator: Any) -> Any:
    op = next((op for op in _OPS if name.startswith(op)), None)
    names = torch_compat.argument_names(operator)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        handle = _begin(op, {**dict(zip(names, args)), **kwargs}, sys._getframe())
        try:
            result = torch_compat.call_native(operator, args, kwargs)
        except BaseException as error:
            completion.fail([handle] if handle else [], error, issuing=True)
            raise
        if handle is not None:
            _issued(handle, result)
        return result

    return kernel


@CALLS
def _begin_wait(tensor: Any, frame: FrameType) -> CallHandle | None:
    handle = _unawaited.pop(torch_compat.storage_identity(tensor), None) if _unawaited else None
    if handle is not None:
        process_group.begin_wait([handle], frame)
    return handle


def _wait_kernel(operator: Any) -> Any:
    def kernel(tensor: Any) -> Any:
        arguments: Any = (operator, (tensor,), {})
        return completion.call_blocking(
            _begin_wait(tensor, sys._getframe()), torch_compat.call_native, arguments, {}
        )

    return kernel


@CALLS
def install() -> None:
    operators = [] if _libraries else list(torch_compat.functional_operators())
    if not operators:
        return
    library = torch_compat.torch().library.Library(torch_compat.FUNCTIONAL, "IMPL")
    _libraries.append(library)
    for name, operator in operators:
        is_wait = name == "wait_tensor"
        kernel = _wait_kernel(operator) if is_wait else _collective_kernel(name, operator)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl(name, kernel, "CPU")
            library.impl(name, kernel, "CUDA")
