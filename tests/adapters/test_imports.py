import subprocess
import sys

import pytest
from support.jobs import PROGRAMS

HERE = PROGRAMS / "adapters"

FRAMEWORKS = ["lightning", "pytorch_lightning", "accelerate", "transformers", "mmengine"]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)


def test_installing_the_guard_imports_no_framework():
    imported = f"set(sys.modules) & {{'torch', *{FRAMEWORKS}}}"
    done = python("-c", f"import sys, ddpguard; ddpguard.install(); print({imported})")
    assert done.stdout == "set()\n"


@pytest.mark.parametrize("name", ["lightning", "accelerate", "transformers", "mmengine"])
def test_a_missing_framework_names_the_extra(name):
    done = python(HERE / "without_frameworks.py", name, *FRAMEWORKS)
    assert f"`{name}` extra" in done.stderr.splitlines()[-1]
