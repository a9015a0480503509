"""When the watcher and the monitor may sleep long, and what they know on waking."""

from ddpguard._record.tempo import Tempo


def brisk():
    tempo = Tempo(0.0)
    tempo.note(20, 0.48, 0.5)
    return tempo


def test_many_calls_up_to_now_are_brisk():
    assert brisk().is_brisk


def test_a_pause_counts_from_the_latest_call_however_long_the_sleep_was():
    tempo = brisk()
    tempo.note(24, 0.6, 1.2)
    assert (tempo.has_moved, tempo.is_brisk, tempo.moved_at) == (True, False, 0.6)
    tempo.note(24, 0.6, 1.4)
    assert (tempo.has_moved, tempo.is_brisk, tempo.moved_at) == (False, False, 0.6)


def test_slow_steps_are_never_brisk_and_do_not_look_paused():
    tempo = Tempo(0.0)
    for calls, latest_at, now in [(1, 0.39, 0.4), (2, 0.45, 0.8)]:
        tempo.note(calls, latest_at, now)
        assert (tempo.is_brisk, tempo.moved_at) == (False, now)
