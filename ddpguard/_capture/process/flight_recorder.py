"""Saves the dumps of torch's Flight Recorder in the live folder, once the attempt has an error.

torch writes them only at the group's timeout, and the guard stops a job long before that.
"""

from __future__ import annotations

import functools
import io
import os
import pickle
import threading
from typing import Any, NoReturn

from ddpguard._capture import torch_compat
from ddpguard._capture.core import accelerator
from ddpguard._capture.core.failsafe import Check
from ddpguard._capture.core.state import guard
from ddpguard._linux import background
from ddpguard._record import flight_dumps, layout
from ddpguard._record.writer import RecordWriter

_DUMPS = Check("the saving of Flight Recorder's dumps")
_DUMP_FUNCTIONS = {"nccl": "_dump_nccl_trace", "gloo": "_dump_fr_trace"}


class _Saving:
    has_begun = False
    task: background.Task[None] | None = None


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"the dump names {module}.{name}")


def begin(_: None) -> None:
    """Start saving, once for each attempt. It gets a thread, since a failed GPU may block it."""
    saving, recorder = guard.attempt.part(_Saving), guard.recorder
    if saving.has_begun or recorder is None:
        return
    saving.has_begun = True
    save = functools.partial(_save, recorder.writer, recorder.identity.rank)
    try:
        saving.task = background.Task(save)
    except RuntimeError:  # the interpreter is shutting down
        save()


def finish(_: None) -> None:
    """Block for up to a second while a dump is being saved, before the record closes."""
    if task := guard.attempt.part(_Saving).task:
        task.wait(layout.FLIGHT_DUMP_TIMEOUT)


def _save(writer: RecordWriter, rank: int) -> None:
    try:
        _write_dumps(os.path.dirname(writer.prefix), rank)
    finally:
        writer.put(layout.FLIGHT_DUMPED_AT, 1)


@_DUMPS
def _write_dumps(folder: str, rank: int) -> None:
    devices = [place.ordinal for place in guard.status.devices.placements if place.committed]
    is_own_thread = background.is_background_thread(threading.get_ident())
    if devices and is_own_thread and torch_compat.torch().cuda.is_initialized():
        accelerator.cuda().select(devices[-1])  # NCCL's dump queries CUDA events
    for backend in flight_dumps.BACKENDS:
        dump = _dump(backend)
        if dump and (data := for_analyser(dump, backend)):
            flight_dumps.write(folder, flight_dumps.name_of(backend, rank), data)


def _dump(backend: str) -> bytes | None:
    """Return torch's dump of this backend's calls, or None if this torch offers none."""
    torch = torch_compat.torch()
    function = getattr(torch._C._distributed_c10d, _DUMP_FUNCTIONS[backend], None)
    if function is None:
        return None
    # To write stacks, torch imports its compiler, which takes longer than the monitor waits.
    has_options = "includeStackTraces" in (function.__doc__ or "")
    options = {"includeStackTraces": "_inductor" in vars(torch)} if has_options else {}
    return bytes(function(**options))


def for_analyser(data: bytes, backend: str) -> bytes | None:
    """Return a dump that `torchfrtrace` can read and that is not too large, or None if empty."""
    dump = _PlainData(io.BytesIO(data)).load()
    if backend == "gloo" and dump.get("entries") and "" in dump.get("pg_config", ()):
        _name_groups(dump)
        data = pickle.dumps(dump, protocol=2)
    while dump.get("entries") and len(data) > flight_dumps.MOST_BYTES:
        del dump["entries"][: (len(dump["entries"]) + 1) // 2]  # the older half
        data = pickle.dumps(dump, protocol=2)
    return data if dump.get("entries") else None


def _name_groups(dump: dict[str, Any]) -> None:
    """List the groups that the calls name, since the analyser fails on the nameless one of gloo.

    The members of a destroyed group are no longer known, so its calls are left out.
    """
    groups = filter(None, map(torch_compat.describe_group, torch_compat.known_groups()))
    members = {group.name: group.ranks for group in groups}
    dump["entries"] = [entry for entry in dump["entries"] if entry["process_group"][0] in members]
    dump["pg_config"] = {
        name: {"name": name, "desc": description, "ranks": str(members[name])}
        for name, description in (entry["process_group"] for entry in dump["entries"])
    }
