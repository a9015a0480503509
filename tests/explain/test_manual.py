"""The registry of codes, and their pages."""

import subprocess
import sys
from pathlib import Path

import pytest

from ddpguard._diagnose.verdict import new_finding
from ddpguard._explain import manual
from ddpguard._model.codes import CHAPTERS, CODES, LATENESS_CODES


def test_every_code_has_one_page():
    assert sorted(page.code for chapter in CHAPTERS for page in chapter.pages) == sorted(CODES)


def test_lateness_is_told_from_proof():
    assert {"rank-stalled", "rank-missing", "straggler"} <= LATENESS_CODES
    assert "deadlock" not in LATENESS_CODES


def test_a_finding_needs_a_registered_code():
    with pytest.raises(ValueError, match="'dedlock' is not a code"):
        new_finding("dedlock", "", [], [], [], "")


def test_importing_the_package_loads_no_pages():
    program = "import sys, ddpguard; assert 'ddpguard._model.codes' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_docs_show_the_pages_that_explain_prints():
    docs = (Path(__file__).parents[2] / "docs" / "codes.md").read_text()
    assert docs == manual.as_markdown() + "\n", "run `make docs`"
