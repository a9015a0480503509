"""Asks about the CUDA driver and the GPUs without ever starting CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any

from ddpguard._model.facts import Gpu


def has_started() -> bool:
    """Return whether torch, or any other library, has started the driver in this process."""
    try:
        library = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)
        return bool(library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _read_gpu(nvml: Any, index: int) -> Gpu:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    total = used = 0
    instances = []
    with contextlib.suppress(nvml.NVMLError):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        total, used = int(memory.total), int(memory.used)
    with contextlib.suppress(nvml.NVMLError):
        is_split = nvml.nvmlDeviceGetMigMode(handle)[0]
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle) if is_split else 0):
            with contextlib.suppress(nvml.NVMLError):
                instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
                instances.append(_text(nvml.nvmlDeviceGetUUID(instance)))
    uuid, name = _text(nvml.nvmlDeviceGetUUID(handle)), _text(nvml.nvmlDeviceGetName(handle))
    return Gpu(index, uuid, name, total, used, tuple(instances))


def gpus() -> tuple[Gpu, ...] | None:
    """Every GPU of the host, whatever CUDA_VISIBLE_DEVICES says; None where NVML is absent."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:
        return None
    try:
        return tuple(_read_gpu(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount()))
    except pynvml.NVMLError:
        return None
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def shared_memory_size() -> int | None:
    with contextlib.suppress(OSError):
        status = os.statvfs("/dev/shm")
        return status.f_blocks * status.f_frsize or None
    return None
