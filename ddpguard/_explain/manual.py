"""Renders a code's page for a terminal. When run, it prints all of them as docs/codes.md."""

from __future__ import annotations

import re
import textwrap

from ddpguard._model.codes import CHAPTERS, PAGES
from ddpguard._model.codes.page import Page

_TERMINAL_WIDTH, _DOCS_WIDTH = 80, 100
_INTRODUCTION = (
    "A code is stable; the words around it may change. A job gets at most one error for each "
    "attempt, the cause. `--ignore CODE` leaves a code out. `ddpguard explain CODE` prints a "
    "code's part of this page."
)
_ORIGIN = (
    "<!-- Made by `python -m ddpguard._explain.manual > docs/codes.md`. Edit the pages there. -->"
)


def _fill(text: str, width: int) -> str:
    return "\n\n".join(
        textwrap.fill(part, width, break_long_words=False, break_on_hyphens=False)
        for part in text.split("\n\n")
    )


def as_text(code: str) -> str:
    page = PAGES[code]
    chapter = next(chapter for chapter in CHAPTERS if page in chapter.pages)
    prose = [page.meaning, f"Usual fix: {page.fix}"]
    background = re.sub(r"\[(.+?)\]\((.+?)\)", r"\1 (docs/\2)", chapter.introduction)
    parts = [
        code,
        *(_fill(part, _TERMINAL_WIDTH) for part in prose),
        f"Wrong:\n{textwrap.indent(page.wrong, '    ')}",
        f"Right:\n{textwrap.indent(page.right, '    ')}",
        background and _fill(f"{chapter.title}: {background}", _TERMINAL_WIDTH),
    ]
    return "\n\n".join(filter(None, parts))


def _section(page: Page) -> list[str]:
    return [
        f"### `{page.code}`",
        _fill(page.meaning, _DOCS_WIDTH),
        _fill(f"Usual fix: {page.fix}", _DOCS_WIDTH),
        f"```{page.language}\n# Wrong\n{page.wrong}\n\n# Right\n{page.right}\n```",
    ]


def as_markdown() -> str:
    index = [
        f"| {chapter.title} | {', '.join(f'[`{p.code}`](#{p.code})' for p in chapter.pages)} |"
        for chapter in CHAPTERS
    ]
    parts = [
        "# Codes",
        _ORIGIN,
        _fill(_INTRODUCTION, _DOCS_WIDTH),
        "\n".join(["| Group | Codes |", "|---|---|", *index]),
    ]
    for chapter in CHAPTERS:
        parts += [f"## {chapter.title}", _fill(chapter.introduction, _DOCS_WIDTH)]
        parts += [part for page in chapter.pages for part in _section(page)]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(as_markdown())
