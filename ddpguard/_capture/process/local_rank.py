"""Records what the script's argument parser makes of the launcher's local rank."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from ddpguard._capture.core import callsites
from ddpguard._capture.core.failsafe import Check
from ddpguard._capture.core.state import guard
from ddpguard._model import facts

if TYPE_CHECKING:
    from argparse import ArgumentParser

_OPTIONS = ("--local_rank", "--local-rank")
_FLAGS = Check("the check of --local_rank")


@_FLAGS
def after_parsing(
    result: tuple[object, list[str]], parser: ArgumentParser, *_: object, **__: object
) -> None:
    namespace, unknown = result
    if "LOCAL_RANK" not in os.environ:
        return
    actions = [a for a in parser._actions if set(a.option_strings) & set(_OPTIONS)]
    rejected = next((word for word in unknown if str(word).startswith(_OPTIONS)), "")
    if not actions and not (rejected and guard.status.devices.flag is None):
        return
    value = getattr(namespace, actions[0].dest, None) if actions else None
    guard.status.devices.flag = facts.LocalRankFlag(
        actions[0].option_strings[0] if actions else "",
        int(str(value)) if str(value).lstrip("-").isdigit() else None,
        callsites.here(),
        any(word.startswith(_OPTIONS) for word in sys.argv) and not rejected,
        rejected,
    )
    guard.update()
