"""Dataclasses to JSON and back, checked against their type hints.

Unknown keys are ignored and missing ones take their defaults, so a field can be added to a
record without a new format version.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import typing
from typing import Any, TypeVar, Union

T = TypeVar("T")


@functools.lru_cache(maxsize=None)
def _defaults(kind: Any) -> tuple[tuple[str, Any], ...]:
    return tuple((field.name, field.default) for field in dataclasses.fields(kind))


def _fields(record: Any) -> dict[str, Any]:
    kind: Any = type(record)
    return {
        name: value
        for name, default in _defaults(kind)
        if (value := getattr(record, name)) != default
    }


def dumps(record: Any) -> bytes:
    return json.dumps(record, default=_fields, separators=(",", ":")).encode()


def loads(kind: type[T], text: bytes) -> T:
    """Raises ValueError for anything but a well-formed `kind`."""
    try:
        record: T = _decode(kind, json.loads(text))
    except (TypeError, RecursionError, OverflowError) as error:
        raise ValueError(f"not a {kind.__name__}: {error}") from None
    return record


@functools.lru_cache(maxsize=None)
def _hints(kind: Any) -> dict[str, Any] | None:
    return typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else None


def _decode(kind: Any, value: Any) -> Any:
    if type(value) is kind:
        return value
    if kind is float and type(value) is int:
        return float(value)
    if type(value) is dict and type(kind) is type and (hints := _hints(kind)) is not None:
        fields = {
            key: item if type(item) is hint else _decode(hint, item)
            for key, item in value.items()
            if (hint := hints.get(key)) is not None
        }
        return kind(**fields)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Union:
        return None if value is None else _decode(arguments[0], value)
    if origin in (list, tuple) and isinstance(value, list):
        return origin([_decode(arguments[0], item) for item in value])
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item) for key, item in value.items()}
    raise TypeError(f"expected {kind}, found {type(value).__name__}")
