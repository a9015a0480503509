"""Imports run one way, and only the parts that need torch can import it."""

import re
from pathlib import Path

import pytest

import ddpguard
from ddpguard._explain import manual
from ddpguard._finding import CODES

PACKAGE = Path(ddpguard.__file__).parent
MAY_IMPORT = {
    "_record": set(),
    "_diagnose": {"_record"},
    "_present": {"_record"},
    "_capture": {"_record", "_diagnose"},
    "_exchange": {"_record"},
    "_explain": set(),
    "_monitor": {"_record", "_exchange", "_diagnose", "_present", "_survey"},
    "_survey": {"_record", "_diagnose", "_present"},
}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    source = "".join(path.read_text() for path in (PACKAGE / layer).rglob("*.py"))
    imported = set(re.findall(r"^\s*from ddpguard\.(\w+)", source, re.MULTILINE))
    assert {name for name in imported if (PACKAGE / name).is_dir()} - {layer} <= MAY_IMPORT[layer]
    assert not re.search(r"^\s*(import|from) torch", source, re.MULTILINE)


def test_every_code_has_a_page():
    assert sorted(page.code for group in manual.GROUPS for page in group.pages) == sorted(CODES)


def test_the_docs_show_the_pages_that_explain_prints():
    docs = (Path(__file__).parents[2] / "docs" / "codes.md").read_text()
    assert docs == manual.as_markdown() + "\n", "run `make docs`"
