"""Writes a rank's record from inside the rank. What is written here survives SIGKILL."""

from __future__ import annotations

import json
import mmap
import os
import threading
import zlib

from ddpguard._model.facts import Identity, NotesEntry
from ddpguard._model.view import Signature
from ddpguard._record import codec, layout


def create_private(path: str, flags: int = os.O_WRONLY | os.O_APPEND) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def encode_signature(signature: Signature) -> bytes:
    text = json.dumps(signature, separators=(",", ":"))
    if len(text) > layout.SIGNATURE_SIZE:
        text = json.dumps(signature._replace(shape=None), separators=(",", ":"))
    return text.encode()


class RecordWriter:
    """Owns a rank's files, for any thread. The recorder writes calls straight into `ring`."""

    def __init__(self, folder: str, identity: Identity) -> None:
        self.prefix = os.path.join(folder, f"rank-{identity.rank}.{identity.process.pid}")
        self._notes = create_private(self.prefix + layout.NOTES_SUFFIX)
        self._notes_status = os.fstat(self._notes)
        self._note_bytes = 0
        self._area_versions: dict[int, int] = {}
        self._lock = threading.RLock()
        self.note(NotesEntry(identity=identity))
        self._draft = self.prefix + ".new"
        file = create_private(self._draft, os.O_RDWR | os.O_TRUNC)
        try:
            # With its blocks reserved, a full disk cannot turn a write to the map into SIGBUS.
            os.posix_fallocate(file, 0, layout.FILE_SIZE)
            self.ring = mmap.mmap(file, layout.FILE_SIZE)
        except OSError:
            os.unlink(self._draft)
            raise
        finally:
            os.close(file)
        layout.PREAMBLE.pack_into(self.ring, 0, layout.MAGIC, layout.FORMAT)

    def reveal(self) -> None:
        """Let readers find the record, once its status is written."""
        os.rename(self._draft, self.prefix + layout.RING_SUFFIX)

    def note(self, note: NotesEntry, share: float = 1.0) -> bool:
        """Append a note, unless that would fill more than `share` of the notes' room."""
        line = codec.dumps(note) + b"\n"
        with self._lock:
            if self._note_bytes + len(line) > share * layout.MOST_NOTE_BYTES:
                return False
            self._note_bytes += len(line)
            if not self._has_notes():
                self._notes = create_private(self.prefix + layout.NOTES_SUFFIX)
            if os.write(self._notes, line) != len(line):
                raise OSError("the disk is full")
        return True

    def _has_notes(self) -> bool:
        """Return whether the descriptor is still the notes file's. A script may have closed it."""
        try:
            return os.path.samestat(os.fstat(self._notes), self._notes_status)
        except OSError as error:
            if error.errno is None:  # such as the TimeoutError of the script's signal handler
                raise
            return False

    def publish(self, area: tuple[int, int], record: object) -> bool:
        """Replace what an area of the ring file holds, and return whether the record fits."""
        offset, size = area
        with self._lock:
            text = codec.dumps(record)
            if len(text) > size - layout.AREA_HEAD.size:
                return False
            version = self._area_versions[offset] = self._area_versions.get(offset, 0) + 1
            start = offset + version % 2 * size
            whole = layout.AREA_HEAD.pack(version, len(text), zlib.crc32(text)) + text
            self.ring[start : start + len(whole)] = whole
        return True

    def put(self, offset: int, value: int) -> None:
        self.ring[offset : offset + 8] = layout.U64.pack(value)

    def get(self, offset: int) -> int:
        return int(layout.U64.unpack_from(self.ring, offset)[0])

    def close(self) -> None:
        """Close the notes file. The map stays valid for as long as some thread holds it."""
        with self._lock:
            if self._has_notes():
                os.close(self._notes)
            self._note_bytes = layout.MOST_NOTE_BYTES
