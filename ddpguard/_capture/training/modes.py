"""Keeps the guard's tensor operations out of the modes that the script has entered."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ddpguard._capture import torch_compat

_QUERIES = ("_len_torch_function_stack", "_len_torch_dispatch_stack", "_is_any_autocast_enabled")


@functools.lru_cache(maxsize=None)
def _queries() -> list[Callable[[], object]]:
    native = torch_compat.torch()._C
    return [getattr(native, name, lambda: True) for name in _QUERIES]  # old torch cannot tell


def may_be_active() -> bool:
    """Return whether a mode may be on. To ask is far quicker than to enter `Unobserved`."""
    functions, dispatch, autocast = _queries()
    return bool(functions() or dispatch() or autocast())


class Unobserved:
    """Turns off gradients, autocast, and function and dispatch modes in this thread.

    Inside it, operate on plain tensors only: a subclass's own kernels are off too.
    """

    __slots__ = ("_autocast", "_dispatch", "_functions", "_had_gradients")

    def __enter__(self) -> None:
        native = torch_compat.torch()._C
        self._functions = _enter(native.DisableTorchFunction)
        self._dispatch = _enter(getattr(native, "_DisableTorchDispatch", None))
        self._autocast = _enter(getattr(native, "_DisableAutocast", None))
        self._had_gradients = native.is_grad_enabled()
        native._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch_compat.torch()._C._set_grad_enabled(self._had_gradients)
        self._autocast = _leave(self._autocast)
        self._dispatch = _leave(self._dispatch)
        self._functions = _leave(self._functions)


def _enter(kind: Any) -> Any:
    switch = kind and kind()
    if hasattr(switch, "__enter__"):  # on old torch, some hold from creation until they are freed
        switch.__enter__()
    return switch


def _leave(switch: Any) -> Any:
    return switch.__exit__(None, None, None) if hasattr(switch, "__exit__") else None
