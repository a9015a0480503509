"""Installs the guard once torch is imported, then runs the `sitecustomize` that this one hides.

Every Python that the command starts runs this file, so it is cheap, and parses on any version.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(_HERE)


def _load(name, path):  # type: (str, str) -> object
    import importlib.util

    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _install(_torch):  # type: (object) -> None
    try:
        # By its path: the command may run in an environment that lacks ddpguard.
        if "ddpguard" not in sys.modules:
            _load("ddpguard", os.path.join(_PACKAGE, "__init__.py"))
        from ddpguard import _api

        _api.install()
    except Exception as error:
        sys.stderr.write("ddpguard: the guard is off in this process: " + str(error) + "\n")


def _run_hidden_sitecustomize():  # type: () -> None
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if sys.hexversion >= 0x03080000 and "_DDPGUARD_SUPERVISOR" in os.environ:
        _imports = _load("ddpguard._imports", os.path.join(_PACKAGE, "_imports.py"))
        vars(_imports)["when_imported"]("torch", _install)
    _run_hidden_sitecustomize()
