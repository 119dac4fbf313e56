"""The types that the schema is declared with, and the validation of a state against it.

A schema is a Python type, a dict with exactly the keys of a record, or an instance of one of the classes here. A dict
with the key `...` allows other keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from proftail.daemon.state.codec import decompress_state

Schema = Any


@dataclass
class MapOf:
    """A dict whose keys are data."""

    key: Schema
    value: Schema


@dataclass
class ListOf:
    item: Schema


@dataclass
class Nullable:
    value: Schema  # Or None.


@dataclass
class Compressed:
    value: Schema  # As compressed msgpack.


class TupleOf:
    """A tuple. Only the order of its fields is stored, and not their names."""

    def __init__(self, **fields: Schema) -> None:
        self.fields = fields


def find_mismatches(value: Any, schema: Schema, path: str = "") -> Iterator[str]:
    """Yield a message for each part of the unpacked `value` at `path` that does not match `schema`."""
    match schema:
        case Nullable():
            yield from () if value is None else find_mismatches(value, schema.value, path)
        case Compressed() if isinstance(value, bytes):
            yield from find_mismatches(decompress_state(value), schema.value, path)
        case dict() if isinstance(value, dict):
            yield from (f"{path}/{key} is not declared" for key in value.keys() - schema.keys() if ... not in schema)
            yield from (f"{path}/{key} is missing" for key in schema.keys() - value.keys() - {...})
            for key in schema.keys() & value.keys():
                yield from find_mismatches(value[key], schema[key], f"{path}/{key}")
        case MapOf() if isinstance(value, dict):
            for key, item in value.items():
                yield from find_mismatches(key, schema.key, f"{path}/(key)")
                yield from find_mismatches(item, schema.value, f"{path}/*")
        case ListOf() if isinstance(value, list):
            for item in value:
                yield from find_mismatches(item, schema.item, f"{path}/*")
        case TupleOf() if isinstance(value, list | tuple) and len(value) == len(schema.fields):
            for item, (name, field_schema) in zip(value, schema.fields.items(), strict=True):
                yield from find_mismatches(item, field_schema, f"{path}/{name}")
        case type() if isinstance(value, (int, float) if schema is float else schema):
            pass
        case _:
            yield f"{path} cannot be {value!r:.60}"
