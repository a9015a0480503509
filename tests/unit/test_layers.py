"""Imports run one way, and only the parts that need torch can import it."""

import re
from pathlib import Path

import pytest

import ddpguard
from ddpguard._finding import CODES

PACKAGE = Path(ddpguard.__file__).parent
MAY_IMPORT = {
    "_record": set(),
    "_diagnose": {"_record"},
    "_present": {"_record"},
    "_capture": {"_record", "_diagnose"},
    "_exchange": {"_record"},
    "_monitor": {"_record", "_exchange", "_diagnose", "_present"},
}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    source = "".join(path.read_text() for path in (PACKAGE / layer).glob("*.py"))
    imported = set(re.findall(r"^\s*from ddpguard\.(\w+)", source, re.MULTILINE))
    assert {name for name in imported if (PACKAGE / name).is_dir()} - {layer} <= MAY_IMPORT[layer]
    assert not re.search(r"^\s*(import|from) torch", source, re.MULTILINE)


def test_every_code_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "codes.md").read_text()
    assert set(re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE)) == CODES
