"""Takes home folders, user names in paths, host names, addresses and GPUs' ids out of text."""

from __future__ import annotations

import dataclasses
import ipaddress
import os
import re
from typing import Any, Iterable, TypeVar

T = TypeVar("T")

_HOME = re.compile(
    r"(?:(?<![\w./-])(?:/[\w.-]+)*?)?/(?:home\w?|[uU]sers)/(?![\w.-]*\.py\b)([\w.@-]*\w)"
    r"|(?<![\w.])/root(?![\w-])"
)
_WORD = re.compile(r"<(?:host\d+|user)>|\w(?:[\w.-]*\w)?")
_ADDRESS = re.compile(
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)"
    r"|(?<![\w:])[0-9a-fA-F]{4}:(?:[0-9a-fA-F]{0,4}:){1,6}[0-9a-fA-F]{1,4}(?![\w:])"
)
_IN_A_URL = re.compile(r"(?<=://)(?:[^/@\s]*@)?(\w[\w.-]*)")
_GPU_ID = re.compile(r"\b((?:GPU|MIG)-[0-9a-f]{4})[0-9a-f-]{4,}")  # its start tells GPUs apart
_HARMLESS = {"localhost", "127.0.0.1", "0.0.0.0", "::1"}


class Anonymiser:
    """Anonymises text. A host always gets the same stand-in, so the text still makes sense."""

    def __init__(self, hosts: Iterable[str], home: str, job_folder: str) -> None:
        self._aliases: dict[str, str] = {}
        named = [host.lower() for host in hosts if host not in _HARMLESS]
        for host in named:
            self._alias(host)
        names = [host for host in named if not _is_address(host)]
        self._domains = tuple({f".{host.partition('.')[2]}" for host in names if "." in host})
        # A message may name node18 when only node17 is on record.
        self._shapes = {_shape(host) for host in names}
        # A name that is no ordinary word is also sought inside others, as in log_node17.txt.
        unusual = sorted((s for s in self._shapes if re.search("[#-]", s)), key=len, reverse=True)
        either = "|".join(r"\d+".join(map(re.escape, shape.split("#"))) for shape in unusual)
        self._embedded = re.compile(rf"(?<![a-z\d])(?:{either or '(?!)'})(?![a-z\d])", re.I)
        home = home.rstrip("/")
        self._folders = {job_folder: "."} if job_folder.count("/") > 1 else {}
        self._folders.update({home: "~"} if home else {})
        users = {os.path.basename(home), *_HOME.findall(job_folder)} - {"", "root"}
        self._users = sorted(users)

    def record(self, record: T) -> T:
        """Return a copy in which every text, at any depth, is anonymous."""
        value: Any = record
        if isinstance(value, str):
            value = self.text(value)
        elif isinstance(value, list):
            value = list(map(self.record, value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            parts = {name: self.record(part) for name, part in vars(value).items()}
            value = dataclasses.replace(value, **parts)
        copy: T = value
        return copy

    def text(self, text: str) -> str:
        for folder, short in self._folders.items():
            text = re.sub(rf"(?<![\w.]){re.escape(folder)}(?![\w-])", short, text)
        text = _GPU_ID.sub(r"\1", _HOME.sub("~", text))
        for user in self._users:  # as in /scratch/NAME
            text = re.sub(rf"(?<=/){re.escape(user)}(?![\w-])", "<user>", text)
        text = _IN_A_URL.sub(lambda match: self._alias(match[1]), text)
        text = _ADDRESS.sub(lambda m: self._alias(m[0]) if _is_address(m[0]) else m[0], text)
        return _WORD.sub(self._word, text)

    def _word(self, match: re.Match[str]) -> str:
        word = match[0]
        if word.startswith("<"):
            return word  # a stand-in already
        if word.lower().endswith(self._domains):
            return self._alias(word)
        if _shape(word) in self._shapes and not word.endswith(".py"):
            return self._alias(word)
        return self._embedded.sub(lambda inner: self._alias(inner[0]), word)

    def _alias(self, host: str) -> str:
        if host in _HARMLESS:
            return host
        key = host.lower() if _is_address(host) else host.lower().partition(".")[0]
        return self._aliases.setdefault(key, f"<host{len(self._aliases) + 1}>")


def _shape(host: str) -> str:
    name = host.lower().partition(".")[0]
    return name if name.isdigit() else re.sub(r"\d+", "#", name)


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
