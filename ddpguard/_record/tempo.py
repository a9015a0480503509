"""How a job's calls follow one another, which decides how long those who watch them may sleep.

Each waking takes a core from the job. While calls are in flow the sleep can be long at no loss,
since the time of the latest call tells at the next look how long they have paused.
"""

from __future__ import annotations

_FEWEST_CALLS, _BRISK_PAUSE = 4, 0.1
_SLOWEST_STEP, _MARGIN = 2.0, 1.25


class Tempo:
    """Calls are in flow while they come briskly, or pause for no longer than a step has taken."""

    def __init__(self, now: float) -> None:
        self.moved_at = now
        self.has_moved = self.is_in_flow = False
        self.usual_pause = 0.0
        self._calls = self._step = 0
        self._stepped_at = now
        self._paces = (0.0, 0.0, 0.0)  # seconds for each step, between the latest looks

    def note(self, calls: int, step: int, latest_at: float, now: float) -> None:
        """At each look: the calls made so far, and the step and the time of the latest."""
        new, self._calls = calls - self._calls, calls
        self.has_moved = new != 0
        if self.has_moved:
            self.moved_at = min(now, latest_at) if self.is_in_flow else now
        if step > self._step:
            pace = (latest_at - self._stepped_at) / (step - self._step)
            self._paces, self._stepped_at = (*self._paces[1:], pace), latest_at
        self._step = step
        pause, pace = now - latest_at, min(self._paces)
        self.usual_pause = _MARGIN * pace if pace < _SLOWEST_STEP else 0.0
        is_brisk = new >= _FEWEST_CALLS and pause < _BRISK_PAUSE
        self.is_in_flow = is_brisk or pause < self.usual_pause
