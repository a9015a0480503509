"""Telling from a thread's instruction that it is in a copy from or to a GPU."""

import operator
import sys
import threading

import pytest

from ddpguard._capture.comms import copies


class Spy:
    """Stands in for a tensor, and notes what the guard makes of each place that uses it."""

    def __init__(self):
        self.seen = []

    def _look(self):
        caller = sys._getframe(2)
        self.seen.append(copies._copy_at(caller.f_code, caller.f_lasti))

    def __getattr__(self, name):
        return lambda *_, **__: self._look() or self

    def __float__(self):
        return self._look() or 1.0

    def __bool__(self):
        return self._look() or True


@pytest.mark.parametrize("is_function", [False, True])
@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("x.item()", ["item"]),
        ("str(x.sum().cpu().tolist())", ["", "cpu", "tolist"]),
        ("x.cuda(int(str(0)), non_blocking=False)", ["cuda"]),
        ("1 + float(x)", ["float"]),
        ("1 if x else 2", ["bool"]),
        ("x.to(device)", ["to"]),
        ("x.to('cuda:1')", ["to"]),
        ("x.to(dtype)", [""]),
        ("x.to(device, dtype)", [""]),
        ("x.float()", [""]),
        ("x.sleep(x.item())", ["item", ""]),
        ("x.sleep(x.item)", [""]),
    ],
)
def test_a_copy_is_known_by_the_function_that_is_being_called(source, names, is_function):
    spy = Spy()
    code = f"def f():\n    return {source}\nfor _ in range(60): f()" if is_function else source
    exec(code, {"x": spy, "device": 0, "dtype": 0})
    assert spy.seen == names * (60 if is_function else 1)  # also once the code is specialised


@pytest.mark.parametrize(
    ("line", "is_hidden"),
    [
        ("side = torch.{}(device)", True),
        ("from torch import Tensor, {}", True),
        ("side = torch.cuda.{}()", False),
        ("def enter(side: torch.{}): ...", False),
    ],
)
def test_a_script_that_makes_a_generic_stream_is_noticed(tmp_path, line, is_hidden):
    file = tmp_path / "streams.py"
    file.write_text(line.format("Stream"))
    assert copies._makes_generic_stream(str(file)) == is_hidden


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="not main")
def test_the_main_thread_stands_still_only_until_it_runs_python_code():
    held, started, seen = threading.Lock(), threading.Lock(), []

    def ask():
        with started:
            seen.extend(copies._progress.none_since(now) for now in (1.0, 2.0))
        held.release()

    held.acquire(), started.acquire()
    thread = threading.Thread(target=ask)
    thread.start()
    # One native call both lets the thread begin and waits for it.
    list(map(operator.methodcaller("__call__"), (started.release, held.acquire)))
    thread.join()
    assert [*seen, copies._progress.none_since(3.0)] == [1.0, 1.0, 3.0]
