"""Defines the findings that the guard shows to the user."""

from dataclasses import dataclass, field
from typing import List

ERROR, WARNING = "error", "warning"
PROVEN, LIKELY = "proven", "likely"


@dataclass
class Location:
    """A line of the user's code, and what `ranks` were doing there."""

    ranks: List[int]
    file: str
    line: int
    source: str = ""
    doing: str = ""
    caller: bool = False  # this line called the location before it


@dataclass
class Stack:
    title: str
    lines: List[str]  # innermost call first


@dataclass
class Finding:
    """One fault. `code` is stable; the texts are for people and may be reworded."""

    code: str
    severity: str
    confidence: str
    summary: str
    culprit_ranks: List[int]
    locations: List[Location] = field(default_factory=list)
    evidence: List[str] = field(default_factory=list)
    fix: str = ""
    stacks: List[Stack] = field(default_factory=list)
