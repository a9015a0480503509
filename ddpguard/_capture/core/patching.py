"""Replaces functions and methods while keeping them recognisable."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any, Callable, TypeVar

from ddpguard._capture import torch_compat

Wrap = Callable[[Any], Callable[..., Any]]

Function = TypeVar("Function", bound=Callable[..., Any])

_MARK = "_ddpguard_wrapper"
# `warnings` and `logging` skip frames from a file with these words when they count `stacklevel`.
_SKIPPED = " (skipped by warnings, like importlib._bootstrap)"


def skipped_by_warnings(function: Function) -> Function:
    """Keep a function that calls torch from being named as the line behind torch's warnings."""
    code = function.__code__
    function.__code__ = code.replace(co_filename=code.co_filename + _SKIPPED)
    return function


def patch(owner: Any, name: str, wrap: Wrap) -> Any:
    """Replace `owner.name` by `wrap(original)`, if `owner` itself defines it and only once."""
    if name not in vars(owner):
        return None
    original = getattr(owner, name)
    if getattr(original, _MARK, False):
        return original
    wrapper = skipped_by_warnings(wrap(original))
    with contextlib.suppress(AttributeError, TypeError):
        functools.update_wrapper(wrapper, original)
    # pybind11 goes by a frame's name to tell an override from a call of the base class's method.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    setattr(wrapper, _MARK, True)
    torch_compat.script_as(original, wrapper)
    setattr(owner, name, wrapper)
    return wrapper


def patch_everywhere(owner: Any, name: str, wrap: Wrap) -> None:
    """Also replace the copies that `from ... import name` has made so far."""
    original = getattr(owner, name, None)
    wrapper = patch(owner, name, wrap)
    if wrapper is None:
        return
    for module in list(sys.modules.values()):
        # Not getattr or vars: lazy modules answer those by importing.
        with contextlib.suppress(AttributeError):
            namespace = object.__getattribute__(module, "__dict__")
            if namespace.get(name) is original:
                namespace[name] = wrapper


def before(hook: Callable[..., object]) -> Wrap:
    """A wrapper that first passes the call's arguments to `hook`."""

    def wrap(original: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            hook(*args, **kwargs)
            return original(*args, **kwargs)

        return wrapper

    return wrap


def by_name(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return a call's arguments by name, or none if the function is about to refuse them."""
    try:
        return dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {}
