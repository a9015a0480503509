"""The codes' pages."""

from pathlib import Path

from ddpguard._explain import manual
from ddpguard._model.finding import CODES


def test_every_code_has_a_page():
    assert sorted(page.code for group in manual.GROUPS for page in group.pages) == sorted(CODES)


def test_the_docs_show_the_pages_that_explain_prints():
    docs = (Path(__file__).parents[2] / "docs" / "codes.md").read_text()
    assert docs == manual.as_markdown() + "\n", "run `make docs`"
