"""The time inside the guard's hooks, which whole steps on a shared machine are too noisy to show.

It leaves out the monitor, and what the hooks cost the step by evicting its data from the caches.
"""

import functools
import time

from ddpguard._capture import guard

seconds, _depth = 0.0, 0


def _timed(function):
    """In place of `safely`, not around it, since hooks find their caller by depth."""

    @functools.wraps(function)
    def timed(*args, **kwargs):
        global seconds, _depth
        began, _depth = time.perf_counter(), _depth + 1
        try:
            return function(*args, **kwargs) if guard.guard.on else None
        finally:
            _depth -= 1
            seconds += 0 if _depth else time.perf_counter() - began

    return timed


guard.safely = _timed
