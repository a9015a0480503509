"""Defines the entries of the registry of codes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Page:
    """Registers one code. `ddpguard explain CODE --json` prints exactly these fields."""

    code: str
    meaning: str
    fix: str
    wrong: str
    right: str
    language: str = "python"


class LatenessPage(Page):
    """Registers a code for lateness. That is never proof, so `strict` leaves it a warning."""


@dataclass(frozen=True)
class Chapter:
    title: str
    introduction: str
    pages: tuple[Page, ...]
