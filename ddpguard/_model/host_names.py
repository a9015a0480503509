"""Writes host names into findings, and finds them there again so that they can be anonymised.

A stored finding has no field for hosts, so these phrases are part of its format.
"""

from __future__ import annotations

import re

UNHEARD = "heard from {hosts} ({ranks})"
PROCESS = "process {pid} on {host}"
GPU_ROW = "host {host}  local rank"
GPU = "of the host {host}"
LIST, LISTED = "hosts: ", "{ranks} on {host}"

_NAME = r"[\w.-]*\w"
_PARTS = {
    "host": f"({_NAME})",
    "hosts": rf"({_NAME}(?:, {_NAME})*)(?: and \d+ more)?",
    "ranks": r"rank.*?",
    "pid": r"\d+",
}


def find(text: str) -> list[str]:
    """Return the host names in a finding's summary, or in one line of its evidence."""
    phrases = [LISTED] if text.startswith(LIST) else [UNHEARD, PROCESS, GPU_ROW, GPU]
    patterns = (re.sub(r"[()]", r"\\\g<0>", phrase).format(**_PARTS) for phrase in phrases)
    return [
        name for each in patterns for found in re.findall(each, text) for name in found.split(", ")
    ]
