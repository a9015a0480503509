"""Runs a callback right after a module is first imported, without importing it."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Sequence

_callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}


class _NotifyingLoader:
    """Wraps a module's real loader, and runs the callbacks once the module has been executed."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _callbacks.pop(name, []):
            callback(sys.modules.get(name, module))


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()  # other import hooks may ask this one in turn

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _NotifyingLoader(spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(name)


_finder = _Finder()


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` now if the module is loaded, or else in the thread that imports it."""
    if sys.modules.get(name) is not None:
        callback(sys.modules[name])
        return
    _callbacks.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
