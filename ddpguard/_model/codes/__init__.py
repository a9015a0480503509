"""Registers every code. To add one, add its `Page` to a chapter and run `make docs`."""

from ddpguard._model.codes import running, setup, silent
from ddpguard._model.codes.page import LatenessPage

CHAPTERS = (*running.CHAPTERS, *setup.CHAPTERS, *silent.CHAPTERS)
PAGES = {page.code: page for chapter in CHAPTERS for page in chapter.pages}
CODES = frozenset(PAGES)
LATENESS_CODES = frozenset(code for code, page in PAGES.items() if isinstance(page, LatenessPage))
