"""When the watcher and the monitor may sleep long, and what they know on waking."""

import pytest

from ddpguard._record.tempo import Tempo


def brisk():
    tempo = Tempo(0.0)
    tempo.note(20, 0, 0.48, 0.5)
    return tempo


def stepping(*seconds):
    """With a look just after each step's only call. It also gives the time of the last."""
    tempo, at = Tempo(0.0), 0.0
    for step, length in enumerate(seconds, 1):
        at += length
        tempo.note(step, step, at, at + 0.01)
    return tempo, at


def test_many_calls_up_to_now_are_in_flow():
    assert brisk().is_in_flow


def test_a_pause_counts_from_the_latest_call_however_long_the_sleep_was():
    tempo = brisk()
    tempo.note(24, 0, 0.6, 1.2)
    assert (tempo.has_moved, tempo.is_in_flow, tempo.moved_at) == (True, False, 0.6)
    tempo.note(24, 0, 0.6, 1.4)
    assert (tempo.has_moved, tempo.is_in_flow, tempo.moved_at) == (False, False, 0.6)


def test_the_first_slow_steps_are_not_in_flow_and_do_not_look_paused():
    tempo = Tempo(0.0)
    for calls, latest_at, now in [(1, 0.39, 0.4), (2, 0.45, 0.8)]:
        tempo.note(calls, calls, latest_at, now)
        assert (tempo.is_in_flow, tempo.moved_at) == (False, now)


@pytest.mark.parametrize(
    ("steps", "pause", "is_in_flow"),
    [
        ((1, 1, 1), 1.1, True),
        ((1, 1, 1), 1.3, False),
        ((0.02, 1.5, 1.5), 0.3, False),
        ((5, 5, 5), 0.3, False),
    ],
    ids=["within a step", "beyond it", "after two hiccups", "very slow steps"],
)
def test_steady_steps_may_pause_for_about_as_long_as_they_take(steps, pause, is_in_flow):
    tempo, at = stepping(*steps)
    tempo.note(len(steps), len(steps), at, at + pause)
    assert tempo.is_in_flow == is_in_flow
