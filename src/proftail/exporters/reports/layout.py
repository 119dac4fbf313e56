"""Lays out table cells in columns for a terminal. No cell is truncated, so names can be copied."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

_COLUMN_GAP = "  "
_MAX_PADDED_WIDTH = 160  # Keeps one very long name from moving every row's numbers off the screen.


class TextColumn(NamedTuple):
    """A column of formatted cells, with its alignment and display width."""

    cells: Sequence[str]  # The header comes first.
    is_number: bool
    width: int

    def pad_cell(self, row_index: int) -> str:
        spaces = " " * (self.width - _get_display_width(self.cells[row_index]))
        return spaces + self.cells[row_index] if self.is_number else self.cells[row_index] + spaces


def build_text_column(cells: Sequence[str], is_number: bool, max_width: int = _MAX_PADDED_WIDTH) -> TextColumn:
    """Return a column whose width is that of its header, or of its widest cell up to `max_width` if greater."""
    widths = list(map(_get_display_width, cells))
    return TextColumn(cells, is_number, max(width for width in widths if width <= max(max_width, widths[0])))


def format_table_lines(columns: Sequence[TextColumn], screen_width: int) -> Iterator[str]:
    """Yield the lines of a table. A `screen_width` of 0 means no limit.

    If the table is too wide, the leading text columns are joined into a row name, and a long name is printed above its
    numbers. Long text columns after the numbers are printed below them. Columns that still do not fit continue in
    another block, which repeats the names.
    """
    if not screen_width or sum(
        len(_COLUMN_GAP) + max(map(_get_display_width, column.cells)) for column in columns
    ) <= screen_width + len(_COLUMN_GAP):
        yield from _format_block(columns, (), 0)
        return
    name_columns = [columns[0], *takewhile(lambda column: not column.is_number, columns[1:])]
    names = [", ".join(cells) for cells in zip(*(column.cells for column in name_columns), strict=True)]
    other_columns = columns[len(name_columns) :]
    wrapped_columns = [
        column
        for column in other_columns
        if not column.is_number and max(map(_get_display_width, column.cells)) > screen_width // 2
    ]
    blocks: list[list[TextColumn]] = [[]]
    for column in (column for column in other_columns if column not in wrapped_columns):
        if blocks[-1] and _get_display_width(names[0]) + _get_total_width([*blocks[-1], column]) > screen_width:
            blocks.append([])
        blocks[-1].append(column)
    for block in blocks:
        name_column = build_text_column(names, is_number=False, max_width=screen_width - _get_total_width(block))
        yield from _format_block([name_column, *block], wrapped_columns * (block is blocks[-1]), screen_width)
        if block is not blocks[-1]:
            yield ""


def wrap_paragraph(text: str, screen_width: int, indent: str = "") -> list[str]:
    """Return `text` as lines of up to `screen_width` characters, broken only at spaces. A width of 0 means no limit."""
    if not screen_width or len(text) <= screen_width:
        return [text]
    return textwrap.wrap(text, screen_width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def _format_block(
    columns: Sequence[TextColumn], wrapped_columns: Sequence[TextColumn], screen_width: int
) -> Iterator[str]:
    """Yield the header, separator and rows of `columns`, with the cells of `wrapped_columns` below each row."""
    name_column = columns[0]
    for row_index, name in enumerate(name_column.cells):
        cells = [column.pad_cell(row_index) for column in columns]
        if screen_width and _get_display_width(name) > name_column.width:
            yield from wrap_paragraph(name, screen_width, _COLUMN_GAP)
            cells[0] = " " * name_column.width
        if line := _COLUMN_GAP.join(cells).rstrip():
            yield line
        if row_index:
            for column in wrapped_columns:
                yield from wrap_paragraph(
                    f"{_COLUMN_GAP}{column.cells[0]}: {column.cells[row_index]}", screen_width, _COLUMN_GAP * 2
                )
        else:
            yield _COLUMN_GAP.join("-" * column.width for column in columns)


def _get_total_width(columns: Sequence[TextColumn]) -> int:
    return sum(len(_COLUMN_GAP) + column.width for column in columns)


def _get_display_width(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    from rich.cells import cell_len  # Slow to import, and rarely needed.

    return cell_len(cell)
