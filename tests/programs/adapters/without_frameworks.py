"""Imports the adapter that the first argument names, with the other arguments' packages hidden."""

import importlib
import sys


class Absent:
    def find_spec(self, name, *_):
        if name in sys.argv[2:]:
            raise ModuleNotFoundError(name, name=name)


sys.meta_path.insert(0, Absent())
importlib.import_module(f"ddpguard.integrations.{sys.argv[1]}")
