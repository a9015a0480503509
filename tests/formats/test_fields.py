"""Pins the fields of stored records.

The codec leaves out a value that equals its default, so a new default or a new name changes what
old records mean. A field may only be added, with a default: then add its line to fields.txt.
"""

import dataclasses
import typing
from pathlib import Path

from ddpguard._model import facts, training, view
from ddpguard._record import events, folders, registry, stack_files, supervision

ROOTS = [
    *(kind for module in (facts, training) for kind in vars(module).values()),
    view.Death,
    events.Event,
    folders.AttemptDescription,
    registry.Entry,
    stack_files.PublishedStack,
    supervision.Supervisor,
]


def spell(default):
    if dataclasses.is_dataclass(default):
        fields = dataclasses.fields(default)
        values = [(field, getattr(default, field.name)) for field in fields]
        changed = [f"{f.name}={spell(value)}" for f, value in values if value != default_of(f)]
        return f"{{{', '.join(changed)}}}"
    return "(required)" if default is dataclasses.MISSING else repr(default)


def default_of(field):
    has_factory = field.default_factory is not dataclasses.MISSING
    return field.default_factory() if has_factory else field.default


def lines_of(kind):
    """Yield a line for each field of `kind`, and of all the records that it may hold."""
    for argument in typing.get_args(kind):
        yield from lines_of(argument)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield f"{kind.__name__}.{field.name} = {spell(default_of(field))}"
            yield from lines_of(hints[field.name])


def stored_fields():
    return sorted({line for kind in ROOTS for line in lines_of(kind)})


def test_stored_fields_keep_their_names_and_defaults():
    assert stored_fields() == Path(__file__).with_name("fields.txt").read_text().splitlines()
