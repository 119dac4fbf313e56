"""Numbers and placeholders in CSV cells, as programs and spreadsheets write them."""

import math
import re

PLACEHOLDERS = frozenset({"", "n/a", "#n/a", "na", "nan", "none", "null", "-", "--", "---", "----"})

_UNSIGNED_DECIMAL = re.compile(r"\d{1,18}(?:\.\d+)?", re.ASCII)
_NORMALIZED_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_GROUPED_NUMBER = re.compile(r"([-+]?[1-9]\d{0,2}([,.' \xa0\u202f\u2019])\d{3}(?:\2\d{3})*)([.,]\d+)?")


def is_placeholder(cell: str) -> bool:
    return cell.strip().lower() in PLACEHOLDERS


def normalize_number(cell: str, delimiter: str = ",", is_integer: bool = False) -> str:
    """Return `cell` with a decimal point and no digit grouping. Raises `ValueError` if it is invalid or ambiguous.

    `1,234` is a fraction, but is rejected as ambiguous if `delimiter` is a comma. With `is_integer` it is 1234, as is
    `1.234` if `delimiter` is a semicolon.
    """
    text = cell.strip()
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        digits, separator, fraction = grouped.groups("")
        if separator == "." and digits.count(separator) > 1 and not (fraction or is_integer):
            raise ValueError(f"{text!r} may have lost its decimal point in a spreadsheet")
        has_single_separator = separator in ",." and digits.count(separator) == 1 and not fraction
        if not has_single_separator or (is_integer and separator == ("." if delimiter == ";" else ",")):
            if not fraction.startswith(separator):
                text = digits.replace(separator, "") + fraction
        elif separator == delimiter:
            raise ValueError(f"{text!r} is ambiguous: save numbers without commas")
    text = text.replace(",", ".")
    if not _NORMALIZED_NUMBER.fullmatch(text):
        raise ValueError(f"{cell[:40]!r} is not a number")
    return text


def parse_number(cell: str, delimiter: str = ",") -> float | None:
    """Return a finite number, or None for a placeholder. Raises `ValueError` for any other `cell`."""
    if _UNSIGNED_DECIMAL.fullmatch(cell):
        return float(cell)
    if is_placeholder(cell):
        return None
    value = float(normalize_number(cell, delimiter))
    if not math.isfinite(value):
        raise ValueError(f"{cell[:40]!r} is out of range")
    return value


def parse_integer(cell: str, delimiter: str = ",") -> int | None:
    """Return an integer of magnitude up to 2**53, or None for a placeholder. Raises `ValueError` otherwise."""
    if len(cell) < 16 and cell.isascii() and cell.isdigit():
        return int(cell)
    if is_placeholder(cell):
        return None
    value = float(normalize_number(cell, delimiter, is_integer=True))
    if not (abs(value) <= 2**53 and value.is_integer()):
        raise ValueError(f"{cell[:40]!r} is not an integer from -2**53 to 2**53")
    return int(value)
