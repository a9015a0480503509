"""Each code's page, for a terminal and as docs/codes.md, which this module prints when run."""

from __future__ import annotations

import re
import textwrap

from ddpguard._explain import pages_running, pages_setup, pages_silent
from ddpguard._explain.page import Page

GROUPS = (*pages_running.GROUPS, *pages_setup.GROUPS, *pages_silent.GROUPS)
PAGES = {page.code: page for group in GROUPS for page in group.pages}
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
    group = next(group for group in GROUPS if page in group.pages)
    prose = [page.meaning, f"Usual fix: {page.fix}"]
    background = re.sub(r"\[(.+?)\]\((.+?)\)", r"\1 (docs/\2)", group.introduction)
    parts = [
        code,
        *(_fill(part, _TERMINAL_WIDTH) for part in prose),
        f"Wrong:\n{textwrap.indent(page.wrong, '    ')}",
        f"Right:\n{textwrap.indent(page.right, '    ')}",
        background and _fill(f"{group.title}: {background}", _TERMINAL_WIDTH),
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
        f"| {group.title} | {', '.join(f'[`{p.code}`](#{p.code})' for p in group.pages)} |"
        for group in GROUPS
    ]
    parts = [
        "# Codes",
        _ORIGIN,
        _fill(_INTRODUCTION, _DOCS_WIDTH),
        "\n".join(["| Group | Codes |", "|---|---|", *index]),
    ]
    for group in GROUPS:
        parts += [f"## {group.title}", _fill(group.introduction, _DOCS_WIDTH)]
        parts += [part for page in group.pages for part in _section(page)]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(as_markdown())
