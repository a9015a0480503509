"""Runs a script as N ranks that nobody stops, like a shell loop. It forks, to import torch once.

usage: launcher.py '[{"RANK": 0}, ...]' SCRIPT
"""

import atexit
import contextlib
import gc
import json
import os
import re
import runpy
import sys

gc.disable()  # it would take a fifth of the time of the imports

import torch  # noqa: E402

environments, script = json.loads(sys.argv[1]), sys.argv[2]
with open(script) as file, contextlib.suppress(ImportError):
    if re.search(r"\bbuild\(|torch\._dynamo", file.read()):
        import torch._dynamo  # noqa: F401 - optimizers import it, which takes a second

gc.freeze()
gc.enable()
atexit.unregister(gc.freeze)  # what the script makes is torn down as in any job
children = []
for environment in environments:
    pid = os.fork()
    if pid == 0:
        os.environ.update({name: str(value) for name, value in environment.items()})
        sys.argv = sys.argv[2:]
        runpy.run_path(script, run_name="__main__")
        break
    children.append(pid)
else:
    sys.exit(1 if any([os.waitpid(pid, 0)[1] for pid in children]) else 0)  # noqa: C419
