"""Gives the guard the streams and events of a GPU. Nothing here waits for a device."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from typing import Any, Callable, Iterator

from ddpguard._capture import torch_compat
from ddpguard._capture.core.patching import Function
from ddpguard._capture.torch_types import Event
from ddpguard._linux import background

_NOT_READY, _RELAXED_CAPTURE_MODE = 600, 2  # the same in CUDA and ROCm
_QUERY_ENDS_WITHIN = 1.0


class Accelerator:
    """Any type of device that `torch.accelerator` knows, such as XPU or NPU."""

    def __init__(self, kind: str) -> None:
        torch = torch_compat.torch()
        self.kind, self._module = kind, torch.get_device_module(kind)
        self.current_stream: Callable[[int], Any] = torch.accelerator.current_stream
        self.stream_id: Callable[[int], int] = lambda index: self.current_stream(index).stream_id
        self.is_capturing: Callable[[], bool] = getattr(
            self._module, "is_current_stream_capturing", bool
        )
        self.new_event: Callable[..., Event] = functools.partial(torch.Event, kind)
        self.record: Callable[[Event, Any], None] = torch.Event.record

    def is_initialized(self) -> bool:
        return bool(self._module.is_initialized())

    def select(self, index: int) -> None:
        """Prepare one of the guard's own threads to query the events of this device."""
        torch_compat.torch().accelerator.set_device_index(index)

    def has_passed(self, event: Any) -> bool:
        return bool(event.query())


class _Cuda(Accelerator):
    """CUDA and ROCm, through functions that old torch has too, and that are quicker."""

    def __init__(self) -> None:
        torch = torch_compat.torch()
        self.kind, self._module = "cuda", torch.cuda
        self.current_stream, self.new_event = torch.cuda.current_stream, torch.cuda.Event
        self.stream_id, self.is_capturing, self.record = torch_compat.cuda_stream_functions()
        self._prefix = "hip" if torch.version.hip else "cuda"
        self._runtime = ctypes.CDLL(None)  # torch loads the runtime with its names global

    def _function(self, name: str) -> Any:
        return getattr(self._runtime, self._prefix + name, None)

    def select(self, index: int) -> None:
        """Keep the thread's queries from starting GPU 0, or from spoiling a graph capture."""
        torch_compat.select_cuda_device(index)
        exchange = self._function("ThreadExchangeStreamCaptureMode")
        exchange = exchange or ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
        exchange(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))

    def has_passed(self, event: Event) -> bool:
        """Ask without the GIL, since a query can block for as long as another thread's call."""
        query = self._function("EventQuery")
        status = query(ctypes.c_void_p(event.cuda_event)) if query else None
        if status == _NOT_READY:
            self._function("GetLastError")()  # or torch's next check in this thread would find it
            return False
        return status == 0 or super().has_passed(event)  # torch raises any error in its own words


@functools.lru_cache(maxsize=None)
def cuda() -> Accelerator:
    return _Cuda()


@functools.lru_cache(maxsize=None)
def of(kind: str) -> Accelerator | None:
    """Return the accelerator of this type of device, or None if it has no streams."""
    if kind == "cuda":
        return cuda()
    module = getattr(torch_compat.torch(), "accelerator", None)
    current = module.current_accelerator() if module and kind != "cpu" else None
    return Accelerator(kind) if current is not None and current.type == kind else None


def record_event(gpu: Accelerator, index: int) -> Event:
    """Record a new event in the device's current stream."""
    event = gpu.new_event()
    gpu.record(event, gpu.current_stream(index))
    return event


class _Captures:
    """The graph captures that are under way. On ROCm a query from any thread can spoil them."""

    def __init__(self) -> None:
        self.graphs: set[int] = set()
        self.querying = threading.RLock()


_captures = _Captures()


def forget_parent() -> None:
    _captures.querying = threading.RLock()


@contextlib.contextmanager
def querying(gpu: Accelerator, index: int) -> Iterator[bool]:
    """Yield whether this thread may query the device's events now. It never blocks."""
    lock = _captures.querying
    if not lock.acquire(blocking=False):
        yield False
        return
    try:
        if not _captures.graphs and background.is_background_thread(threading.get_ident()):
            gpu.select(index)
        yield not _captures.graphs
    finally:
        lock.release()


def wrap_capture_begin(original: Function) -> Function:
    def begin(graph: object, *args: Any, **kwargs: Any) -> Any:
        _captures.graphs.add(id(graph))
        if _captures.querying.acquire(timeout=_QUERY_ENDS_WITHIN):
            _captures.querying.release()
        try:
            return original(graph, *args, **kwargs)
        except BaseException:
            _captures.graphs.discard(id(graph))
            raise

    return begin


def wrap_capture_end(original: Function) -> Function:
    def end(graph: object, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            _captures.graphs.discard(id(graph))

    return end
