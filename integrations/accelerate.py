"""`install()`, before or after `Accelerator(...)`."""

from __future__ import annotations

from typing import Any

import ddpguard
from ddpguard.integrations._frameworks import require

__all__ = ["install"]

require("accelerate", "accelerate")


def install(**settings: Any) -> None:
    """Call it on every process; before `Accelerator(...)` it covers set-up too.

    `settings` are those of `ddpguard.install`.
    """
    ddpguard.install(**settings)
