"""`ddpguard patch`: prints a diff for each script, and applies it on request."""

from __future__ import annotations

import contextlib
import difflib
import os
import shutil
import sys
import tempfile

from ddpguard._cli import rewriting
from ddpguard._outputs.text import plain


def _say(path: str, message: str) -> None:
    print(plain(f"ddpguard: {path}: {message}"), file=sys.stderr)


def _print_diff(path: str, old: bytes, new: bytes) -> None:
    name = os.fsencode(path)
    sides = (old.splitlines(keepends=True), new.splitlines(keepends=True))
    for line in difflib.diff_bytes(difflib.unified_diff, *sides, name, name):
        if sys.stdout.isatty():
            print(plain(line.rstrip(b"\r\n").decode(errors="replace").expandtabs()))
        else:  # byte for byte, so that `patch` and `git apply` take it
            ending = b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n"
            sys.stdout.buffer.write(line + ending)
    sys.stdout.flush()


def _replace(path: str, content: bytes) -> None:
    target = os.path.realpath(path)
    if not os.access(target, os.W_OK):
        raise PermissionError(13, "it is read-only")
    handle, draft = tempfile.mkstemp(dir=os.path.dirname(target), suffix=".ddpguard")
    try:
        with open(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(handle)
        with contextlib.suppress(PermissionError):
            os.chown(draft, os.stat(target).st_uid, os.stat(target).st_gid)
        shutil.copymode(target, draft)
        os.replace(draft, target)
    except BaseException:
        os.unlink(draft)
        raise


def _patch_file(path: str, write: bool, revert: bool, guard_only: bool) -> None:
    if path.endswith(".ipynb"):  # its JSON would parse as Python
        raise rewriting.Unparsable(
            1, "a notebook is not a script; call ddpguard.install() in a cell"
        )
    with open(path, "rb") as file:
        source = file.read()
    rewrite = rewriting.reverted(source) if revert else rewriting.patched(source, not guard_only)
    _print_diff(path, source, rewrite.source)
    for note in rewrite.notes:
        _say(path, note)
    if rewrite.source == source:
        _say(path, "it holds no patch" if revert else "it is guarded already")
    elif write or revert:
        _replace(path, rewrite.source)
        _say(path, "restored" if revert else "patched; `ddpguard patch --revert` undoes it")
    else:
        _say(path, "not changed; --write applies this diff")


def main(paths: list[str], write: bool, revert: bool, guard_only: bool) -> int:
    status = 0
    for path in paths:
        try:
            _patch_file(path, write, revert, guard_only)
        except BrokenPipeError:
            raise
        except (OSError, RecursionError, rewriting.Unparsable) as error:
            _say(path, f"left untouched: {getattr(error, 'strerror', None) or error}")
            status = 1
    return status
