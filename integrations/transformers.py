"""`Trainer(callbacks=[DDPGuardCallback()])`, for transformers."""

from __future__ import annotations

from typing import Any

import ddpguard
from ddpguard.integrations._frameworks import require

__all__ = ["DDPGuardCallback"]

_BASE: Any = require("transformers", "transformers")[0].TrainerCallback


class DDPGuardCallback(_BASE):  # type: ignore[misc]
    """Installs the guard when it is built; before `TrainingArguments` it covers set-up too.

    `settings` are those of `ddpguard.install`.
    """

    def __init__(self, **settings: Any) -> None:
        ddpguard.install(**settings)
