"""Replaces functions and methods while keeping them recognisable."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable

Wrap = Callable[[Any], Callable[..., Any]]

_MARK = "_ddpguard_wrapper"


def patch(owner: Any, name: str, wrap: Wrap) -> Any:
    """Replace `owner.name` by `wrap(original)`, if `owner` itself defines it and only once."""
    if name not in vars(owner):
        return None
    original = getattr(owner, name)
    if getattr(original, _MARK, False):
        return original
    wrapper = wrap(original)
    with contextlib.suppress(AttributeError, TypeError):
        functools.update_wrapper(wrapper, original)
    # pybind11 goes by a frame's name to tell an override from a call of the base class's method.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    setattr(wrapper, _MARK, True)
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
