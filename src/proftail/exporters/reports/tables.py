"""Number formatters, and writers of tables as terminal text, Markdown, CSV and JSON records."""

import csv
import io
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from itertools import compress, islice, takewhile
from typing import Any, TextIO

from proftail.common.escaping import escape_markdown, escape_spreadsheet_cell, escape_unprintable
from proftail.common.table import FormatName, Table, TableColumn
from proftail.exporters.reports import layout

_MISSING_CELL = "-"


def format_quantity(number: int, noun: str) -> str:
    """Return `number` followed by `noun`, in the plural unless `number` is 1."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_truncation_note(omitted_count: int, noun: str) -> str:
    """Return a note that `omitted_count` rows of `noun` were omitted, or an empty string for 0."""
    return f"Not shown: {format_quantity(omitted_count, noun)}. --top 0 lists all." if omitted_count else ""


def shorten_paths(paths: Iterable[str]) -> dict[str, str]:
    """Return a map from each of `paths` to that path without the directories common to all."""
    components_by_path = {path: path.split("/") for path in paths}
    levels = zip(*(components[:-1] for components in components_by_path.values()), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {path: "/".join(components[common_depth:]) for path, components in components_by_path.items()}


def format_count(value: float) -> str:
    return f"{value:,.0f}"


def format_decimal(value: float) -> str:
    """Format `value` with at least three significant digits but at most three decimals, and no exponent."""
    magnitude = abs(value)
    decimals = 0 if magnitude >= 1000 or not magnitude else 1 if magnitude >= 10 else 2 if magnitude >= 1 else 3
    return f"{value:,.{decimals}f}"


def format_microseconds(seconds: float) -> str:
    return format_decimal(seconds * 1e6)


def format_milliseconds(seconds: float) -> str:
    return format_decimal(seconds * 1e3)


def format_giga(value: float) -> str:
    return format_decimal(value / 1e9)


def format_tera(value: float) -> str:
    return format_decimal(value / 1e12)


def format_percent(share: float) -> str:
    return f"{share:.1%}"


def format_ratio(value: float) -> str:
    return f"{value:,.2f}"


def format_change(quotient: float) -> str:
    """Format `quotient`, after divided by before, as a signed percentage change."""
    return f"{round(quotient - 1, 3) or 0:+,.1%}"


_FORMATTERS: dict[FormatName, Callable[[Any], str]] = {
    "text": str,
    "count": format_count,
    "figure": format_decimal,
    "microseconds": format_microseconds,
    "tera": format_tera,
    "percent": format_percent,
    "ratio": format_ratio,
}


def build_records(table: Table) -> list[dict[str, Any]]:
    """Return one dictionary per row of `table`, with the columns that have a key."""
    keys = [column.key for column in table.columns]
    return [{key: cell for key, cell in zip(keys, row, strict=True) if key} for row in table.rows]


def write_json(document: Mapping[str, Any], out: TextIO) -> None:
    """Write `document` as ASCII-only JSON, so that no name can contain a terminal control sequence."""
    chunks = json.JSONEncoder(indent=2).iterencode(document)
    while text := "".join(islice(chunks, 4096)):  # Standard output may be unbuffered.
        out.write(text)
    out.write("\n")


def write_csv(table: Table, out: TextIO) -> None:
    """Write the columns of `table` that have a key as CSV, with text escaped for spreadsheets."""
    writer = csv.writer(out, lineterminator="\n")
    keys = [column.key for column in table.columns]
    for row in (keys, *table.rows):
        cells = compress(row, keys)
        writer.writerow(escape_spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in cells)


def write_page(parts: Iterable[Table | str], out: TextIO, as_markdown: bool = False) -> None:
    """Write the non-empty paragraphs and tables of `parts` as text or Markdown, separated by blank lines."""
    non_empty_parts = (part for part in parts if (part.rows if isinstance(part, Table) else part))
    for index, part in enumerate(non_empty_parts):
        out.write("\n" if index else "")
        if isinstance(part, Table):
            (_write_markdown if as_markdown else _write_text)(part, out)
        elif as_markdown:
            out.write(f"{escape_markdown(part)}\n")
        else:
            _write_paragraph(part, out)


def render_page(parts: Iterable[Table | str]) -> str:
    write_page(parts, text := io.StringIO())
    return text.getvalue()


def _write_markdown(table: Table, out: TextIO) -> None:
    """Write `table` to `out` as an escaped Markdown heading, table and note."""
    visible_columns = _format_visible_columns(table, escape_markdown)
    lines = [
        [escape_markdown(column.heading) for column, _ in visible_columns],
        ["---:" if column.format != "text" else "---" for column, _ in visible_columns],
        *zip(*(cells for _, cells in visible_columns), strict=True),
    ]
    out.write(f"### {escape_markdown(table.title)}\n\n")
    out.writelines(f"| {' | '.join(line)} |\n" for line in lines)
    if table.note:
        out.write(f"\n{escape_markdown(table.note)}\n")


def _write_text(table: Table, out: TextIO) -> None:
    """Write the title, aligned rows and note of `table` to `out`, fitted to the screen width."""
    text_columns = [
        layout.build_text_column([escape_unprintable(column.heading), *cells], is_number=column.format != "text")
        for column, cells in _format_visible_columns(table, escape_unprintable)
    ]
    _write_paragraph(table.title, out)
    out.writelines(f"{line}\n" for line in layout.format_table_lines(text_columns, _get_screen_width()))
    if table.note:
        _write_paragraph(table.note, out)


def _write_paragraph(text: str, out: TextIO) -> None:
    out.writelines(f"{line}\n" for line in layout.wrap_paragraph(escape_unprintable(text), _get_screen_width()))


def _get_screen_width() -> int:
    """Return $COLUMNS or the terminal's width, or else 0, so that rows are not wrapped in a pipe."""
    return shutil.get_terminal_size(fallback=(0, 0)).columns


def _format_visible_columns(table: Table, escape: Callable[[str], str]) -> list[tuple[TableColumn, list[str]]]:
    """Return each column that has a heading and a value, with its formatted and escaped cells."""
    visible_columns = []
    for index, column in enumerate(table.columns):
        values = [row[index] for row in table.rows]
        if column.heading and any(value not in (None, "") for value in values):
            formatter = _FORMATTERS[column.format] if isinstance(column.format, str) else column.format
            visible_columns.append(
                (column, [_MISSING_CELL if value is None else escape(formatter(value)) for value in values])
            )
    return visible_columns
