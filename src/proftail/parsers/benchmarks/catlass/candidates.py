"""Parses one timed tiling candidate from a CSV row or a block of terminal output."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from proftail.parsers.text.csv_values import is_placeholder, parse_integer, parse_number

DURATION_COLUMN = "task_duration(us)"
_REQUIRED_COLUMNS = ("case_id", DURATION_COLUMN, "device_id", "operation", "description", *"mnkabc")
# Keys excluded from `Gemm.extra`. Only terminal output has the tile columns, which repeat the description.
_STANDARD_COLUMNS = frozenset({*_REQUIRED_COLUMNS, "l0_tile_shape", "l1_tile_shape", "swizzle", ""})
_MAX_TEXT_LENGTH = 1000
_DESCRIPTION_PATTERN = re.compile(r"catlass_gemm_(.+)(?:_[^_]+x[^_]+){3}_(\d+x\d+x\d+)_(\d+x\d+x\d+)_([^_]*)", re.ASCII)


class Tiling(NamedTuple):
    kind: str
    l1_tile_shape: str
    l0_tile_shape: str
    swizzle: str


class Gemm(NamedTuple):
    """The GEMM problem on which candidates are ranked, regardless of their kernel kind."""

    device: int
    operation: str
    m: int
    n: int
    k: int
    a: str
    b: str
    c: str
    extra: str  # Such as `element_size=4,group_count=128`.


class TilingCandidate(NamedTuple):
    case_id: int
    description: str
    microseconds: float | None  # None if the candidate failed.


def is_header(keys: Sequence[str]) -> bool:
    """Return whether `keys` are a tuner header. Two columns may be missing, so that row errors can name them."""
    return sum(key not in keys for key in _REQUIRED_COLUMNS) <= 2


def parse_tiling(description: str) -> Tiling:
    """Split a candidate's `description` into its parts, which are empty if it does not match the pattern."""
    match = _DESCRIPTION_PATTERN.fullmatch(description)
    return Tiling(*match.groups()) if match else Tiling("", "", "", "")


def parse_candidate(cells: Mapping[str, str], delimiter: str = ",") -> tuple[Gemm, TilingCandidate]:
    """Parse `cells`, keyed by column. Raises `ValueError` for a missing or invalid cell."""
    if missing := [key for key in _REQUIRED_COLUMNS if key not in cells]:
        raise ValueError(f"the column {missing[0]} is missing")
    case_id, device, m, n, k = (
        _parse_non_negative(key, cells[key], delimiter) for key in ("case_id", "device_id", *"mnk")
    )
    duration = parse_number(cells[DURATION_COLUMN], delimiter)
    if duration and not 0.001 <= duration < 2**53:
        raise ValueError(f"{duration} is not a duration in microseconds")
    extras = sorted(item for item in cells.items() if item[0] not in _STANDARD_COLUMNS)
    extra = ",".join(f"{key}={cell}" for key, cell in extras if not is_placeholder(cell))
    operation, description, a, b, c = (cells[key] for key in ("operation", "description", *"abc"))
    if sum(map(len, (operation, description, a, b, c, extra))) > _MAX_TEXT_LENGTH:
        raise ValueError(f"the text cells have more than {_MAX_TEXT_LENGTH} characters in total")
    gemm = Gemm(device, operation, m, n, k, a, b, c, extra)
    return gemm, TilingCandidate(case_id, description, duration or None)


def _parse_non_negative(key: str, cell: str, delimiter: str) -> int:
    """Return `cell` as a non-negative integer. Raises a `ValueError` that names the column `key`."""
    try:
        value = parse_integer(cell, delimiter)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
    if value is None or value < 0:
        raise ValueError(f"{key} must be a non-negative integer, got {cell[:40]!r}")
    return value
