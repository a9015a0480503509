"""The form of one code's page."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Page:
    code: str
    meaning: str
    fix: str
    wrong: str
    right: str
    language: str = "python"


@dataclass(frozen=True)
class Group:
    title: str
    introduction: str
    pages: tuple[Page, ...]
