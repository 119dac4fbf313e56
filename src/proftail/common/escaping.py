"""Escapes untrusted text for terminals, spreadsheets and Markdown."""

import re
from collections.abc import Sequence

# Spreadsheets in many locales also start a new cell at a semicolon. A signed number, or the remainder of a shape such
# as "4;-1,8", is not a formula and must stay unchanged.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[ "]*[=+\-@])(?![ "]*[+-][\d.,"]*(?:[eE][+-]?\d+)?(?:;|$))""")
_FORMULA_SIGNS = "=+-@"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def escape_unprintable(text: str) -> str:
    """Return `text` on one line, with each unprintable character written as a Python escape.

    This covers control codes, direction overrides and the surrogates of undecodable bytes.
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_control_characters(text: str) -> str:
    """Return `text` with control codes, direction overrides and surrogates written as Python escapes.

    Unlike `escape_unprintable`, it keeps newlines and does not depend on the Unicode version, so stored label
    values stay stable.
    """
    if text.isprintable():
        return text
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_spreadsheet_cell(text: str) -> str:
    """Return `escape_unprintable(text)` with an apostrophe before each possible formula. Numbers are unchanged.

    A trailing tab is kept: the vendor appends one to a start time so that spreadsheets keep all its digits.
    """
    body = text.removesuffix("\t")
    return _FORMULA.sub("'", escape_unprintable(body)) + text[len(body) :]


def escape_spreadsheet_column(cells: Sequence[str]) -> Sequence[str]:
    """Apply `escape_spreadsheet_cell` to `cells`, with a fast path for columns that need no escaping."""
    joined_text = "\n".join(cells) + "\n"
    if joined_text.count("\n") == len(cells):
        joined_text = joined_text.replace("\t\n", "").replace("\n", "")
    if joined_text.isprintable() and not any(sign in joined_text for sign in _FORMULA_SIGNS):
        return cells
    escaped_cells = {cell: escape_spreadsheet_cell(cell) for cell in set(cells)}
    return [escaped_cells[cell] for cell in cells]


def escape_markdown(text: str) -> str:
    """Return `escape_unprintable(text)` with Markdown syntax escaped, including the table delimiter."""
    return _MARKUP.sub(r"\\\g<0>", escape_unprintable(text))
