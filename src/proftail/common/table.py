"""The table model that `exporters.reports.tables` renders as text, Markdown, CSV and JSON.

A table's column list defines its JSON field names and its CSV column order. Both are public:
append new columns, and never derive a key from an attribute name.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

type FormatName = Literal["text", "count", "figure", "microseconds", "tera", "percent", "ratio"]


class TableColumn[Item = Any](NamedTuple):
    key: str  # The CSV and JSON field name, ending in the base unit. If empty, those formats omit the column.
    heading: str = ""  # The text and Markdown heading. If empty, those formats omit the column.
    format: FormatName | Callable[[Any], str] = "text"  # Any format but "text" is right-aligned.
    getter: Callable[[Item], Any] | None = None  # Returns an item's cell. By default, the cell is `item[key]`.

    def get_cell(self, item: Any) -> Any:
        """Return the cell of `item` in this column, or None if the value is unknown."""
        return self.getter(item) if self.getter else item.get(self.key)


class Table(NamedTuple):
    """A table to render. A benchmark parser declares one without rows, and refers to it from each `ResultRow`."""

    tool: str  # The display name of the benchmark tool, or empty.
    name: str  # The JSON field name and the value of `--table`.
    title: str
    columns: tuple[TableColumn, ...]
    note: str = ""  # Printed below the table.
    rows: Sequence[Sequence[Any]] = ()  # Text and Markdown omit a column whose cells are all None.


def build_table[Item](
    name: str, title: str, columns: Sequence[TableColumn[Item]], items: Iterable[Item], note: str = ""
) -> Table:
    """Return a table with one row for each of `items`."""
    rows = [[column.get_cell(item) for column in columns] for item in items]
    return Table("", name, title, tuple(columns), note, rows)
