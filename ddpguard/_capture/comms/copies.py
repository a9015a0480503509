"""Tells from outside whether a thread is held in a copy to or from a GPU, as in `item()`.

Wrapping those methods of Tensor would slow every call and change what subclasses and compilers
see. So the heartbeat reads which native function the thread is in, and checks that it stays there.
"""

from __future__ import annotations

import contextlib
import ctypes
import dis
import functools
import re
import sys
import traceback
from types import CodeType, FrameType

from ddpguard._record import frames, sources

_HELD_AFTER = 0.5  # on a tensor in host memory, none of these takes so long without the GIL
_COPIES = ("item", "tolist", "cpu", "cuda", "float", "int", "bool")
_TRUTH_TESTS = re.compile(r"(POP_)?JUMP_(\w+_)?IF_(TRUE|FALSE)|TO_BOOL|UNARY_NOT")
_NAMES_A_DEVICE = re.compile(r"^(cuda|cpu|gpu)|(^|_)(device|rank)$", re.I)
_GENERIC_STREAM = re.compile(
    r"\btorch\.Stream\(|accelerator\.current_stream\(|^\s*from torch import .*\bStream\b"
)


class _Progress:
    """Tells since when the main thread has run no Python code.

    The interpreter runs a pending call at that thread's next instruction. This one is a function
    of Python's C API, so no code of the guard's runs there, and nothing can be raised.
    """

    def __init__(self) -> None:
        self._since: set[float] = set()

    def none_since(self, now: float) -> float:
        for moment in tuple(self._since):
            return moment
        self._since.add(now)
        api = ctypes.pythonapi
        if api["Py_AddPendingCall"](api["PySet_Clear"], ctypes.py_object(self._since)):
            self._since.clear()
        return now


_progress = _Progress()  # it must outlive any pending call


class Copies:
    def __init__(self) -> None:
        self._place: tuple[int, ...] = ()
        self._since = 0.0

    def under_way(
        self, frame: FrameType, calls: int, is_main: bool, now: float
    ) -> tuple[str, float] | None:
        """Return the function that the thread is held in, and since when."""
        code, offset = frame.f_code, frame.f_lasti
        place = (id(frame), id(code), offset, calls)
        if place != self._place:
            self._place, self._since = place, now
        codes = [each.f_code for each, _ in traceback.walk_stack(frame)]
        name = _copy_at(code, offset) or _object_collective(codes)
        if not name:
            return None
        # A loop may be seen at one place every time. Only the main thread can be asked directly.
        since = max(self._since, _progress.none_since(now)) if is_main else self._since
        return (name, since) if now - since >= _HELD_AFTER * (1 if is_main else 2) else None


def _object_collective(codes: list[CodeType]) -> str:
    """Return the name of one that is reading sizes, and neither pickling nor in a call."""
    inner = next((c.co_name for c in codes if c.co_filename.endswith("distributed_c10d.py")), "")
    return inner if re.fullmatch(r"[a-z]\w+_object(_list)?", inner) else ""


@functools.lru_cache(maxsize=64)
def _copy_at(code: CodeType, offset: int) -> str:
    """Return the name of the copy that this instruction makes, or an empty string."""
    if code.co_filename.endswith("torch/_tensor_str.py"):
        return "print"
    every = list(dis.get_instructions(code))
    last = sum(each.offset <= offset for each in every) - 1
    last += every[last].opname == "PRECALL"  # once specialised, it makes the call by itself
    call = every[last]
    if _TRUTH_TESTS.match(call.opname):
        return "bool"
    if not call.opname.startswith("CALL"):
        return ""
    # Go back over the arguments, by their effect on the stack, to what loads the function.
    goal, effect, first = 0 if call.opname.startswith("CALL_FUNCTION") else -1, 0, last + 1
    while first > 1 and (first > last or effect < goal or every[first - 1].opname == "PRECALL"):
        first -= 1
        effect += dis.stack_effect(every[first].opcode, every[first].arg)
    name = next(each.argval for each in reversed(every[:first]) if each.opname != "PUSH_NULL")
    if name == "to":  # with a dtype, it may be converting a large tensor in host memory
        words = [str(each.argval) for each in every[first:last]]
        return "to" if call.arg == 1 and any(map(_NAMES_A_DEVICE.search, words)) else ""
    is_cast = every[first - 1].opname in ("LOAD_METHOD", "LOAD_ATTR") and name in _COPIES[4:]
    return name if name in _COPIES and not is_cast else ""


def may_hide_its_stream(frame: FrameType) -> bool:
    """Return whether the script may have entered a `torch.Stream`, which no hook can see.

    It reads the files on the stack, and the script's own modules, once each.
    """
    files = {each.f_code.co_filename for each, _ in traceback.walk_stack(frame)}
    for module in list(sys.modules.values()):
        # Not getattr or vars: lazy modules answer those by importing.
        with contextlib.suppress(AttributeError):
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str) and file.endswith(".py") and _is_the_scripts(file):
                files.add(file)
    return any(map(_makes_generic_stream, files))


@functools.lru_cache(maxsize=None)
def _is_the_scripts(file: str) -> bool:
    return frames.owner(file) == frames.USER


@functools.lru_cache(maxsize=None)
def _makes_generic_stream(file: str) -> bool:
    is_ours = frames.owner(file) == frames.OWN
    return not is_ours and any(map(_GENERIC_STREAM.search, sources.lines_of(file)))
