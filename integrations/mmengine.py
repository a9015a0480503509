"""A hook for mmengine and mmdet, switched on from the config.

    custom_imports = dict(imports=["ddpguard.integrations.mmengine"])
    custom_hooks = [dict(type="DDPGuardHook")]

Importing this module installs the guard: hooks are built only after the group is set up.
"""

from __future__ import annotations

from typing import Any

import ddpguard
from ddpguard.integrations._frameworks import require

__all__ = ["DDPGuardHook"]

_BASE: Any = require("mmengine", "mmengine.hooks")[0].Hook


class DDPGuardHook(_BASE):  # type: ignore[misc]
    """`settings` are those of `ddpguard.install`."""

    def __init__(self, **settings: Any) -> None:
        ddpguard.install(**settings)


require("mmengine", "mmengine.registry")[0].HOOKS.register_module(module=DDPGuardHook, force=True)
ddpguard.install()
