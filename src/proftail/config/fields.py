"""Declares the fields of a configuration dataclass, and validates their values."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from proftail.common.errors import UserError


class Declaration(NamedTuple):
    """What the loader, `--help` and the reference manual need to know about one field."""

    topic: str
    parse: Callable[[object], Any]  # A function of `converters`. For a list, it converts one item.
    metavar: str  # Empty for a flag that takes no value.
    help: str
    commands: tuple[str, ...]  # The commands that use the field. All others get its default.
    default: object  # As a user would write it.
    separator: str  # Not empty for a list. It separates the items in a variable, and in a flag if it is a comma.
    is_local_path: bool  # A relative path in a TOML file is resolved against the file's directory.

    def format_help(self) -> str:
        """Return the help text with the default value."""
        return self.help if self.default is None or not self.metavar else f"{self.help} (default: {self.default})"


class FieldConflictError(UserError):
    """An invalid combination of fields. `template` has one `{}` for each of the field `names`."""

    def __init__(self, template: str, *names: str) -> None:
        self._template, self._names = template, names
        super().__init__(self.format_message(str))

    def format_message(self, format_name: Callable[[str], str]) -> str:
        """Return the message with each field's name converted by `format_name`, for example to its flag."""
        return self._template.format(*map(format_name, self._names))


def declare_field(
    topic: str,
    parse: Callable[[object], Any],
    metavar: str,
    help: str,
    commands: tuple[str, ...] = ("serve",),
    default: object = None,
    separator: str = "",
    is_local_path: bool = True,
) -> Any:
    """Return a dataclass field that carries a `Declaration` of these arguments."""
    declaration = Declaration(topic, parse, metavar, help, commands, default, separator, is_local_path)
    parsed_default = () if separator else None if default is None else parse(default)
    return dataclasses.field(default=parsed_default, metadata={"declaration": declaration})


def get_declarations(config_class: type[Any]) -> dict[str, Declaration]:
    """Return the declarations of the dataclass `config_class`, by field name."""
    return {field.name: field.metadata["declaration"] for field in dataclasses.fields(config_class) if field.metadata}


def parse_value(declaration: Declaration, value: object, name: str) -> Any:
    """Convert `value`, or one item of a list. Raises a `UserError` that starts with `name`."""
    try:
        return declaration.parse(value)
    except ValueError as error:
        raise UserError(f"{name}: {error}, not {value!r}") from None


def validate_fields(config: Any) -> None:
    """Raise a `UserError` that names the field, unless each declared field of `config` holds a valid, parsed value."""
    for name, declaration in get_declarations(type(config)).items():
        value = getattr(config, name)
        if value is getattr(type(config), name):  # The default.
            continue
        if declaration.separator and not isinstance(value, tuple | list):
            raise UserError(f"{name}: expected a tuple, not {value!r}")
        for item in value if declaration.separator else [value]:
            if (parsed := parse_value(declaration, item, name)) != item:
                raise UserError(f"{name}: expected a parsed value such as {parsed!r}, not {item!r}")
