import subprocess
import sys

import pytest

FRAMEWORKS = ["lightning", "pytorch_lightning", "accelerate", "transformers", "mmengine"]


def python(source):
    return subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, timeout=120
    )


def test_installing_the_guard_imports_no_framework():
    done = python(
        f"import sys, ddpguard; ddpguard.install(); print(set(sys.modules) & {{'torch', *{FRAMEWORKS}}})"
    )
    assert done.stdout == "set()\n"


@pytest.mark.parametrize("name", ["lightning", "accelerate", "transformers", "mmengine"])
def test_a_missing_framework_names_the_extra(name):
    done = python(f"""
import sys
class Absent:
    def find_spec(self, name, *_):
        if name in {FRAMEWORKS}:
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Absent())
import ddpguard.integrations.{name}
""")
    assert f"`{name}` extra" in done.stderr.splitlines()[-1]
