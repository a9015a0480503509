"""An installed copy, away from the checkout, does the main job."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import PROGRAMS

HERE = PROGRAMS / "packaging"

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.packaging


def call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, timeout=300, **options)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy(jobs, tmp_path, source):
    copy, target = tmp_path / "source", tmp_path / "site-packages"
    for name in ("ddpguard", "integrations"):
        shutil.copytree(
            ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    pip = [sys.executable, "-m", "pip", "-q"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        call(*pip, "wheel", *offline, "-w", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "copy"]):
            call(*git, *step)
        requirement = f"git+{copy.as_uri()}"
    call(*pip, "install", *offline, "--target", target, requirement)
    sources = {path.relative_to(ROOT) for path in (ROOT / "ddpguard").rglob("*.py")}
    sources |= {
        "ddpguard" / path.relative_to(ROOT) for path in (ROOT / "integrations").rglob("*.py")
    }
    assert {path.relative_to(target) for path in target.rglob("*.py")} == sources

    job = jobs.run(HERE / "names_its_copy.py", env={"PYTHONPATH": f"{target}:{ROOT / 'tests'}"})
    job.verdict("collective-mismatch")
    assert f"{target}/ddpguard/__init__.py" in job.output
