"""Words the line that says where Flight Recorder's dumps are."""

from __future__ import annotations

import os
from typing import Sequence

from ddpguard._outputs import text
from ddpguard._record import flight_dumps


def describe(folders: Sequence[str], backend: str, job_folder: str = os.sep) -> str:
    """Return the line for the attempt folders that hold dumps of this backend."""
    first = os.path.join(folders[0], flight_dumps.FOLDER, backend)
    place = text.short_path(first, job_folder) if first.startswith(job_folder + os.sep) else first
    others = len(folders) - 1
    more = f" and {others} more such folder{'s' if others > 1 else ''}" if others else ""
    return f"Flight Recorder's dumps, for `torchfrtrace`, are in {place}{more}"
