"""Converts the values of settings and flags.

Each `parse_*` function takes text from a flag or variable, or any TOML value. It returns the parsed value, or raises
a `ValueError` that says what was expected. It returns a valid, already parsed value unchanged, so the same function
validates the arguments of the Python API.
"""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

lazy from proftail.parsers.roles import KernelRole  # It imports NumPy, which `top` does not need.

DEFAULT_ADDRESS = "127.0.0.1:10910"

_SECONDS_BY_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_RECORDED_LABELS = ("device", "chip", "rank", "cann_version", "driver_version")
_NUMBER = r"\d{1,18}(?:\.\d+)?"
_UNIT = "(ms|[smhdw])"
_DURATION_COMPONENT = rf"({_NUMBER}) *{_UNIT}"


class Address(NamedTuple):
    host: str  # Empty for all interfaces.
    port: int  # 0 for an ephemeral port.

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("expected a non-empty string")
    return value


def parse_path(value: object) -> Path:
    if not isinstance(value, str | Path) or not value or "\0" in str(value):
        raise ValueError("expected a path")
    return Path(value)


def parse_count(value: object) -> int:
    """Return `value` as an integer of at least 1. Raises `ValueError`."""
    if not re.fullmatch(r"[0-9](_?[0-9]){0,17}", str(value)) or int(str(value)) < 1:
        raise ValueError("expected a whole number above 0")
    return int(str(value))


def parse_count_or_zero(value: object) -> int:
    return 0 if value == "0" else parse_count(value)


def parse_number(value: object) -> float:
    """Return `value` as a finite float above 0. Raises `ValueError`."""
    try:
        result = float(str(value))
    except ValueError:
        result = math.nan
    if not 0 < result < math.inf:
        raise ValueError("expected a number above 0")
    return result


def parse_duration(value: object) -> float:
    """Return seconds, from a number of seconds or from text such as `90s` or `1h30m`."""
    if type(value) is float and 0 < value < 1e18:
        return value
    text = str(value).strip()
    if re.fullmatch(_NUMBER, text):
        text += "s"
    if re.fullmatch(f"(?:{_DURATION_COMPONENT} *)+", text):
        seconds = sum(float(size) * _SECONDS_BY_UNIT[unit] for size, unit in re.findall(_DURATION_COMPONENT, text))
        if seconds:
            return seconds
    raise ValueError("expected a duration above 0, such as 500ms, 90s, 5m, 1h30m or 7d")


def parse_duration_or_zero(value: object) -> float:
    return 0.0 if re.fullmatch(rf"0+(?:\.0+)? *{_UNIT}?", str(value)) else parse_duration(value)


def parse_size(value: object) -> int:
    """Return bytes. As in `du` and `sort -h`, KB is 1000, while K and KiB are 1024."""
    match = re.fullmatch(rf"({_NUMBER}) *(?:([KMGT])(I?B)?|B)?", str(value).strip().upper())
    if not match:
        raise ValueError("expected a size, such as 4096, 16MiB or 50GB")
    base = 1000 if match[3] == "B" else 1024
    return int(float(match[1]) * base ** " KMGT".index(match[2] or " "))


def parse_address(value: object) -> Address:
    match = re.fullmatch(r"(?:\[([^]]+)\]|([^:/\s]*)):([0-9]{1,5})", str(value))
    if not match or int(match[3]) > 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:10910, [::1]:10910 or :10910")
    return Address(match[1] or match[2], int(match[3]))


def parse_pattern(value: object) -> re.Pattern[str]:
    try:
        return re.compile(value if isinstance(value, re.Pattern) else parse_text(value))
    except (re.error, OverflowError) as error:
        raise ValueError(f"expected a regular expression ({error})") from None


def parse_label_pattern(value: object) -> re.Pattern[str]:
    """Return a pattern whose group names are valid label names. An invalid one would fail every scrape."""
    compiled = parse_pattern(value)
    for name in compiled.groupindex:
        if name in _RECORDED_LABELS:
            raise ValueError(f"expected no group named {name}, a label that the run itself gives")
        if not name.isascii() or name.startswith("__"):
            raise ValueError("expected group names that are ASCII and do not start with __")
    return compiled


def parse_role_rule(value: object) -> tuple[KernelRole, str]:
    """Return the role and the glob of a `ROLE=GLOB` rule. Raises `ValueError`."""
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], KernelRole):
        return value[0], parse_text(value[1])
    names = {role.name.lower(): role for role in KernelRole}
    name, _, pattern = parse_text(value).partition("=")
    if name not in names or not pattern:
        raise ValueError(f"expected ROLE=GLOB, where ROLE is one of {', '.join(names)}")
    return names[name], pattern


def parse_rewrite_rule(value: object) -> tuple[str, str]:
    """Return a pattern and its replacement. The last `=` separates them, because a pattern may contain `(?=`."""
    match value:
        case (str(source), str(replacement)) if isinstance(value, tuple):
            pass
        case _:
            source, _, replacement = parse_text(value).rpartition("=")
    if not source:
        raise ValueError("expected REGEX=REPLACEMENT")
    try:
        parse_pattern(source).sub(replacement, "")
    except (re.error, IndexError) as error:
        raise ValueError(f"expected a replacement that fits the pattern ({error})") from None
    return source, replacement


def parse_device_pair(value: object) -> tuple[int, int]:
    text = "=".join(map(str, value)) if isinstance(value, tuple) else str(value)
    match = re.fullmatch(r"([0-9]{1,5}) *= *([0-9]{1,5})", text)
    if not match:
        raise ValueError("expected RECORDED=ACTUAL device numbers, such as 0=4")
    return int(match[1]), int(match[2])


def parse_boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("expected true or false")
    return value


def create_range_parser[T: float](
    parse: Callable[[object], T], minimum: float, unit: str = ""
) -> Callable[[object], T]:
    """Return a converter like `parse` that accepts only values from `minimum` to 1e9, in `unit`."""

    def parse_in_range(value: object) -> T:
        if not minimum <= (parsed := parse(value)) <= 1e9:
            raise ValueError(f"expected a value between {minimum}{unit} and 1e9{unit}")
        return parsed

    return parse_in_range


def create_choice_parser(*choices: str) -> Callable[[object], str]:
    def parse_choice(value: object) -> str:
        if str(value).lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return str(value).lower()

    return parse_choice


def create_argument_type[T](parse: Callable[[object], T]) -> Callable[[str], T]:
    """Return `parse` as an argparse `type`, whose error message says what was expected."""

    def convert_argument(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None

    return convert_argument
