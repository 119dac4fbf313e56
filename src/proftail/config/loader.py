"""Builds configuration objects from flags, `PROFTAIL_*` variables and TOML files."""

import argparse
import dataclasses
import os
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple
lazy import tomllib

from proftail.common.errors import UserError
from proftail.config.converters import parse_path
from proftail.config.fields import Declaration, FieldConflictError, get_declarations, parse_value
from proftail.config.settings import DIRECTORY_COMMANDS, Root, Settings

SETTING_DECLARATIONS = get_declarations(Settings)
_DIRECTORY_DECLARATIONS = {
    field.name: SETTING_DECLARATIONS[field.name] for field in dataclasses.fields(Root) if field.name != "path"
}
_MAX_UNGROUPED_SETTINGS = 12  # `--help` groups a longer list by topic.
_VARIABLE_PREFIX = "PROFTAIL_"


class ConfigSource(NamedTuple):
    """The unparsed values from one source (flags, variables or a file), by field name."""

    values: Mapping[str, object]
    format_name: Callable[[str], str] = str  # Converts a field name to its spelling in this source.
    error_prefix: str = ""
    directory: Path | None = None  # The base of relative paths, if that is not the working directory.


def load_config[T](config_class: type[T], *sources: ConfigSource, names: Collection[str] | None = None) -> T:
    """Return an instance of the dataclass `config_class`. A later source overrides an earlier one.

    Every value is validated, but only the fields in `names` are set, unless that is None. Raises a `UserError` that
    names the source and the field.
    """
    values: dict[str, Any] = {}
    for source in sources:
        values |= _parse_source(source, get_declarations(config_class))
    try:
        return config_class(**{name: value for name, value in values.items() if names is None or name in names})
    except FieldConflictError as error:
        raise UserError(sources[-1].error_prefix + error.format_message(sources[-1].format_name)) from None


def load_settings(args: argparse.Namespace, environment: Mapping[str, str] = os.environ) -> Settings:
    """Return the settings of `args.command`. Raises `UserError`.

    A flag overrides a variable, which overrides the TOML file. Lists are replaced, not merged.
    """
    declarations = _get_command_declarations(args.command)
    sources = [_read_variables(environment), read_flags(args, declarations)]
    variable_paths = _split_list(environment.get("PROFTAIL_DIRS", ""), ":")
    directory_lists = [
        [_parse_directory(path, "PROFTAIL_DIRS: ") for path in variable_paths],
        [_parse_directory(path, "DIR: ") for path in getattr(args, "dirs", ())],
    ]
    if file_name := args.config or environment.get("PROFTAIL_CONFIG"):
        file = Path(file_name)
        table = read_toml(file)
        _reject_unknown_keys(table, [*SETTING_DECLARATIONS, "dirs"], f"{file}: ")
        entries = _ensure_list(table.pop("dirs", []))
        directory_lists.insert(0, [_parse_directory(entry, f"{file}: dirs: ", file.parent) for entry in entries])
        sources.insert(0, ConfigSource(table, error_prefix=f"{file}: ", directory=file.parent))
    settings = load_config(Settings, *sources, names=declarations)
    if args.command not in DIRECTORY_COMMANDS:
        return settings
    if not (directories := next(filter(None, reversed(directory_lists)), None)):
        raise UserError("no directory given: name one, or set `dirs` in the configuration file")
    roots = (dataclasses.replace(settings.create_root(overrides["path"]), **overrides) for overrides in directories)
    return dataclasses.replace(settings, dirs=tuple(roots))


def add_settings(parser: argparse.ArgumentParser, command: str) -> None:
    """Add `--config` and the settings of `command` to `parser`, and `DIR...` for `serve` and `prune`."""
    parser.set_defaults(command=command)
    if command in DIRECTORY_COMMANDS:
        parser.add_argument("dirs", nargs="*", metavar="DIR", help="a directory at or above profiler output")
    declarations = _get_command_declarations(command)
    example = next(iter(declarations))
    general_group = parser.add_argument_group(
        "settings",
        f"A setting such as {format_flag(example)} may also be a variable\n({_format_variable(example)}) or "
        f"a key in a file ({example}).\nA flag beats a variable, which beats the file.",
    )
    general_group.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    groups = dict.fromkeys((declaration.topic for declaration in declarations.values()), general_group)
    if len(declarations) > _MAX_UNGROUPED_SETTINGS:
        groups = {topic: parser.add_argument_group(topic) for topic in groups}
    for name, declaration in declarations.items():
        add_flag(groups[declaration.topic].add_argument, name, declaration)


def add_flag(add_argument: Callable[..., object], name: str, declaration: Declaration) -> None:
    """Call `add_argument` for the flag of the field `name`. Its value stays text until `load_config` parses it."""
    flag, help_text = format_flag(name), declaration.format_help()
    if not declaration.metavar:
        add_argument(flag, action="store_const", const=True, help=help_text)
    elif declaration.separator:
        add_argument(flag, metavar=declaration.metavar, action="append", help=f"{help_text} (repeatable)")
    else:
        add_argument(flag, metavar=declaration.metavar, help=help_text)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_flags(args: argparse.Namespace, declarations: Mapping[str, Declaration]) -> ConfigSource:
    """Return the flags of `declarations` that are set in `args`."""
    values = {}
    for name, declaration in declarations.items():
        if (value := getattr(args, name, None)) is not None:
            values[name] = _split_list(",".join(value), ",") if declaration.separator == "," else value
    return ConfigSource(values, format_flag)


def read_toml(file: Path) -> dict[str, Any]:
    """Return the content of the TOML `file`. Raises `UserError`."""
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{file}: not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{file}: not valid TOML: {error}") from None


def _get_command_declarations(command: str) -> dict[str, Declaration]:
    return {name: declaration for name, declaration in SETTING_DECLARATIONS.items() if command in declaration.commands}


def _format_variable(name: str) -> str:
    return _VARIABLE_PREFIX + name.upper()


def _read_variables(environment: Mapping[str, str]) -> ConfigSource:
    """Return the settings in `environment`. An empty variable counts as unset."""
    names = {_format_variable(name): name for name in (*SETTING_DECLARATIONS, "dirs", "config")}
    values = {}
    for variable, value in environment.items():
        name = names.get(variable)
        if name is None and variable.startswith(_VARIABLE_PREFIX):
            # Only a likely misspelling is an error, because Kubernetes sets variables such as PROFTAIL_PORT.
            if matches := get_close_matches(variable.removeprefix(_VARIABLE_PREFIX).lower(), names.values(), 1, 0.8):
                raise UserError(f"unknown variable {variable}; did you mean {_format_variable(matches[0])}?")
        elif name in SETTING_DECLARATIONS and value:
            separator = SETTING_DECLARATIONS[name].separator
            values[name] = _split_list(value, separator) if separator else value
    return ConfigSource(values, _format_variable)


def _parse_source(source: ConfigSource, declarations: Mapping[str, Declaration]) -> dict[str, Any]:
    """Return the converted values of `source` by name, with local paths resolved against its directory. Reject unknown
    keys.
    """
    _reject_unknown_keys(source.values, declarations, source.error_prefix)
    values: dict[str, Any] = {}
    for name, unparsed in source.values.items():
        declaration, label = declarations[name], source.error_prefix + source.format_name(name)
        if declaration.separator:
            values[name] = tuple(parse_value(declaration, item, label) for item in _ensure_list(unparsed))
        else:
            value = parse_value(declaration, unparsed, label)
            is_local_path = isinstance(value, Path) and declaration.is_local_path
            values[name] = _resolve_path(value, source.directory) if is_local_path else value
    return values


def _parse_directory(entry: object, error_prefix: str, base_directory: Path | None = None) -> dict[str, Any]:
    """Return the fields of `Root` that `entry` sets. It is a path, or a table with `path` and other settings."""
    table = entry if isinstance(entry, dict) else {"path": entry}
    if misplaced := [key for key in table if key in SETTING_DECLARATIONS and key not in _DIRECTORY_DECLARATIONS]:
        raise UserError(f"{error_prefix}unknown key {misplaced[0]}; move it above the first [[dirs]] table")
    _reject_unknown_keys(table, ["path", *_DIRECTORY_DECLARATIONS], error_prefix)
    try:
        path = _resolve_path(parse_path(table.pop("path", None)), base_directory)
    except ValueError:
        raise UserError(f"{error_prefix}every directory needs a path") from None
    return {"path": path, **_parse_source(ConfigSource(table, error_prefix=error_prefix), _DIRECTORY_DECLARATIONS)}


def _resolve_path(path: Path, base_directory: Path | None) -> Path:
    return base_directory / os.path.expanduser(path) if base_directory else path


def _reject_unknown_keys(keys: Collection[str], valid_keys: Collection[str], error_prefix: str) -> None:
    for key in keys:
        if key not in valid_keys:
            hint = "".join(f"; did you mean {name}?" for name in get_close_matches(key, valid_keys, 1))
            raise UserError(f"{error_prefix}unknown key {key}{hint}")


def _ensure_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _split_list(text: str, separator: str) -> list[str]:
    return [item.strip() for item in text.split(separator) if item.strip()]
