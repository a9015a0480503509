"""Finds where a message begins and ends, and who printed it, also when newlines are lost."""

from __future__ import annotations

import re
from typing import Callable, NamedTuple

from ddpguard._model import secrets

_LONGEST_LEAD, _LONGEST_MESSAGE = 600, 1200
_RANK = re.compile(
    r"\[rank(\d{1,6})\]:|\[\d+,(\d{1,6})\]<std(?:out|err)>:|\[(?:default|"
    r"trainer)(?P<local>\d{1,3})\]:"
)
# srun --label, Ray, kubectl --prefix, docker compose, pdsh.
_LABEL = re.compile(
    r" *(?P<task>\d{1,6}): |\([\w.]* ?pid=\d+[^)]{0,40}\)|\[pod/[^\]]{1,200}\]"
    r"|[a-z][\w.-]{0,60}\d(?: +\||:) "
)
_BREAKS = (
    r"Traceback \(most recent|terminate called|During handling of the|The above exception was"
    r"|File \"[^\"]{0,300}\", line|-- Process \d+ terminated|(?:WARNING|ERROR|INFO):\w+[.:]"
    r"|(?<!\[)\b[EWI]\d{4} \d\d:\d\d|\[\d{4}-\d\d-\d\d[ T]|(?:slurmstepd|srun)[\w-]{0,40}: "
)
_BREAK = re.compile(_BREAKS)
_MESSAGE_END = re.compile(
    rf"[\r\n]|\[rank\d+\]:|\[[EWI]\d{{0,4}} |CUDA kernel errors might|\d+%\||```|{_BREAKS}"
)
_OPENER = re.compile(r"\[[EWI]\d{0,4} |what\(\):|\b[\w.]{0,80}(?:Error|Exception): ")
_WARNING = re.compile(r"\[W\d{0,4} |\bW\d{4} |Warning: |\bWARNING\b|\[(?i:warning)\]")
_ERROR = re.compile(r"\[E\d{0,4} |what\(\):|(?:Error|Exception): |\bERROR\b")
_PROGRAM_TEXT = re.compile(
    r"(?:\b(?:raise [\w.]+\(|(?:el)?if |print\(|match=|grep (?:-\w+ )*)|^\s+)"
    r"""[fr]?["'][\w :]{0,20}$"""
)


class Speaker(NamedTuple):
    """What the prefix of a line tells about the process that printed it."""

    rank: int | None = None
    is_local: bool = False  # the rank counts within one host
    label: str = ""
    task: int | None = None  # srun's number: a rank, or a host if each task is a launcher

    def may_be(self, other: Speaker) -> bool:
        """Return whether both may be one process. A label is lost after a progress bar."""
        has_both = self.label and other.label
        return self.rank == other.rank and not (has_both and self.label != other.label)


def lead(text: str, position: int) -> str:
    """Return the text before `position` on its line."""
    before = text[max(0, position - _LONGEST_LEAD) : position]
    return before[max(before.rfind("\n"), before.rfind("\r")) + 1 :]


def _after_last(pattern: re.Pattern[str], text: str) -> str:
    return text[max((match.end() for match in pattern.finditer(text)), default=0) :]


def speaker(before: str) -> Speaker:
    label = _LABEL.match(before) if len(before) < _LONGEST_LEAD else None
    task = int(label["task"]) if label and label["task"] else None
    marks = list(_RANK.finditer(before))
    if not marks or _BREAK.search(before, marks[-1].end()):
        return Speaker(None, False, label[0] if label else "", task)
    mark = marks[-1]
    return Speaker(int(mark[1] or mark[2] or mark["local"]), bool(mark["local"]))


def message_end(text: str, position: int) -> int:
    limit = min(len(text), position + _LONGEST_MESSAGE)
    end = _MESSAGE_END.search(text, position, limit)
    return end.start() if end else limit


def opening(before: str) -> str:
    """Return the part of `before` that opens the same message: an exception's name or a log tag."""
    before = _after_last(_RANK, _after_last(_BREAK, before))[-200:]
    openers = list(_OPENER.finditer(before))
    return before[openers[-1].start() :] if openers else ""


def is_warning(before: str) -> bool:
    return bool(_WARNING.search(_after_last(_ERROR, before)[-200:]))


def is_program_text(before: str) -> bool:
    """Return whether the message is only quoted, in source that raises it or looks for it."""
    return bool(_PROGRAM_TEXT.search(_after_last(_RANK, before)[-80:]))


def tidy(text: str, longest: int = 300, mask: Callable[[str], str] = secrets.mask) -> str:
    """Make a piece of a log fit to be quoted: on one line, short, and without secrets."""
    text = mask(" ".join(text.split()))
    return text if len(text) <= longest else f"{text[: longest - 3]}..."
