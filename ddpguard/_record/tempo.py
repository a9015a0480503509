"""How fast calls follow one another, which decides how long those who watch them may sleep.

Each waking takes a core from the job. While calls come briskly the sleep can be long at no loss,
since the time of the latest call tells at the next look how long they have paused.
"""

from __future__ import annotations

_FEWEST_CALLS, _LONGEST_PAUSE = 4, 0.1


class Tempo:
    def __init__(self, now: float) -> None:
        self.moved_at = now
        self.has_moved = self.is_brisk = False
        self._calls = 0

    def note(self, calls: int, latest_at: float, now: float) -> None:
        """At each look: the calls made so far, and the time of the latest."""
        new, self._calls = calls - self._calls, calls
        self.has_moved = new != 0
        if self.has_moved:
            self.moved_at = min(now, latest_at) if self.is_brisk else now
        self.is_brisk = new >= _FEWEST_CALLS and now - latest_at < _LONGEST_PAUSE
