"""Runs first in every process of a test's job, most of whose time goes into imports."""

import atexit
import gc

gc.set_threshold(50_000)
# Collecting the frameworks' modules at exit takes a second. launcher.py turns this off again.
atexit.register(gc.freeze)
