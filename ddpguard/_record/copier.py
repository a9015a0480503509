"""Keeps the run folder up to date with an attempt's live folder."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import shutil
import threading
import time

from ddpguard._model.errors import RunFolderError
from ddpguard._record import events, flight_dumps, folders, layout, live, monitor_launch
from ddpguard._record.reader import record_prefixes
from ddpguard._record.writer import create_private

PERIOD = 5.0
ATTEMPTS_KEPT = 3  # besides the one that is running
_BLOCK, _LAST_COPY_TAKES = 4096, 5.0


def _changed_spans(old: bytes, new: bytes) -> list[tuple[int, int]]:
    """Return the runs of blocks that differ. `old` counts as zeros beyond its end."""
    old = old.ljust(len(new), b"\0")
    spans = []
    for differs, blocks in itertools.groupby(
        range(0, len(new), _BLOCK), lambda at: old[at : at + _BLOCK] != new[at : at + _BLOCK]
    ):
        if differs:
            starts = list(blocks)
            spans.append((starts[0], starts[-1] + _BLOCK))
    return spans


class Copy:
    """Copies a live folder's files. Only blocks that changed are written, so copies are sparse."""

    def __init__(self, source: str, target: str) -> None:
        self._source, self.target = source, target
        self._written: dict[str, bytes] = {}

    def update(self) -> None:
        """Bring the copy up to date, or raise OSError. A folder that was removed stays removed."""
        prefixes = map(os.path.basename, record_prefixes(self._source))
        names = [events.FILE, *(each + suffix for each in prefixes for suffix in layout.SUFFIXES)]
        contents = {}
        for name in names:
            path = os.path.join(self._source, name)
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                contents[name] = file.read()
        # What is read first is written last, so a reader finds all that a ring or an event names.
        for name, content in reversed(list(contents.items())):
            if name in self._written and not self._is_as_written(name):
                del self._written[name]
            if self._written.get(name) != content:
                self._write(name, self._written.pop(name, None), content)
                self._written[name] = content
        flight_dumps.copy(self._source, self.target)

    def _is_as_written(self, name: str) -> bool:
        """Return whether a file is still there, and nobody has cut it short."""
        with contextlib.suppress(FileNotFoundError):
            return os.stat(os.path.join(self.target, name)).st_size == len(self._written[name])
        return False

    def _write(self, name: str, old: bytes | None, new: bytes) -> None:
        path = os.path.join(self.target, name)
        draft = os.path.join(self.target, folders.DRAFT_PREFIX + "copy")
        opened = draft if old is None else path
        flags = os.O_WRONLY | (os.O_TRUNC if old is None else 0)
        # It is closed each time, because that is when NFS shows the changes to other hosts.
        with open(create_private(opened, flags), "wb") as file:
            for start, end in reversed(_changed_spans(old or b"", new)):  # a ring's header last
                file.seek(start)
                file.write(new[start:end])
            file.truncate(len(new))
        if old is None:
            os.replace(draft, path)


def _make_folder(attempt: str) -> str:
    """Return the attempt's folder in the run folder. It is made after those of earlier attempts."""
    described = folders.read_attempt(attempt)
    if described is None:
        return ""
    with open(os.path.join(attempt, folders.ATTEMPT_FILE), "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not live.copy_of(attempt):
            earlier = described.previous and _make_folder(live.path_of(described.previous))
            try:
                run = os.path.dirname(earlier) if os.path.isdir(earlier) else described.dir
                run = run or folders.new_run_folder(described.root)
                live.set_copy(attempt, folders.new_attempt(run, described))
            except OSError as error:
                _fall_back(attempt, error.strerror or str(error))
    return live.copy_of(attempt)


def _fall_back(attempt: str, reason: str) -> str:
    """Give the attempt a run folder on this host's own disk, and tell the user."""
    described = folders.read_attempt(attempt) or folders.describe_attempt()
    wanted = live.run_folder_of(attempt) or described.dir or described.root
    run = folders.new_run_folder(folders.local_folder("runs"))
    live.set_copy(attempt, folders.new_attempt(run, described))
    message = f"cannot write to {wanted} ({reason}); the record goes to {run}"
    events.append(attempt, events.Event(events.MOVED, message))
    return live.copy_of(attempt)


def _thin_out(copy: str) -> None:
    """Bound the size of a run that sets up many times, as a sweep does.

    The latest attempts stay whole, and so does the first with a finding. Of the others, only
    the findings stay.
    """
    own = folders.read_attempt(copy)
    finished = []
    for path in folders.numbered_attempts(os.path.dirname(copy)).values():
        other = folders.read_attempt(path)
        is_ours = own and other and (other.run, other.place) == (own.run, own.place)
        if other and is_ours and not monitor_launch.is_running(live.path_of(other.live)):
            finished.append(path)
    has_first_finding = False
    for path in finished[:-ATTEMPTS_KEPT]:
        if not any(event.finding for event in events.EventReader(path).new_events()):
            shutil.rmtree(path)
        elif has_first_finding:
            live.remove_records(record_prefixes(path))
        else:
            has_first_finding = True


class Copier:
    """Copies in a thread of its own, which is all that a stalled file system can block."""

    def __init__(self, attempt: str) -> None:
        self._attempt = attempt
        self._condition = threading.Condition()
        self._wanted, self._done = 1, 0
        self._busy_since: float | None = None
        self._problem = ""
        threading.Thread(target=self._run, daemon=True).start()

    def hurry(self) -> None:
        with self._condition:
            self._wanted += 1
            self._condition.notify_all()

    def flush(self, seconds: float = folders.STALLED_AFTER) -> bool:
        """Copy now, and return whether that worked. The time counts from when it got stuck."""
        self.hurry()
        with self._condition:
            left = seconds - (time.monotonic() - self._busy_since if self._busy_since else 0.0)
            is_done = self._condition.wait_for(lambda: self._done == self._wanted, left)
        return is_done and not self._problem

    def finish(self) -> bool:
        """Make the last copy, on this host's disk if need be, and return whether that worked."""
        if self.flush(_LAST_COPY_TAKES):
            return True
        with contextlib.suppress(OSError):
            spare = _fall_back(self._attempt, self._problem or "it does not answer")
            Copy(self._attempt, spare).update()
            return True
        return False

    def _run(self) -> None:
        copy = None
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._wanted > self._done, PERIOD)
                wanted, self._busy_since = self._wanted, time.monotonic()
            try:
                if copy is None:
                    copy = self._begin()
                copy.update()
                self._problem = ""
            except OSError as error:
                self._problem = error.strerror or str(error)
            with self._condition:
                self._done, self._busy_since = wanted, None
                self._condition.notify_all()

    def _begin(self) -> Copy:
        target = _make_folder(self._attempt)
        if not target:
            raise FileNotFoundError("its live folder is gone")
        with contextlib.suppress(OSError, RunFolderError):
            live.prune()
            _thin_out(target)
        return Copy(self._attempt, target)
