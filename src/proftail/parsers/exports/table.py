"""Converts the lines of an export to typed columns.

pyarrow converts the lines as they are. If it rejects any of them, they are first normalised row by row, which
handles spreadsheet number formats and reports each invalid row by its line number.
"""

import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa
lazy from pyarrow import csv as arrow_csv

from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Floats, Ints, Mask
from proftail.parsers.exports.columns import DURATION, INTEGER_COLUMNS, START, STREAM, TASK, get_column_indexes
from proftail.parsers.text.csv_reader import CsvReader
from proftail.parsers.text.csv_values import is_placeholder, normalize_number, parse_integer, parse_number
from proftail.parsers.text.lines import LineBlock

MAX_START_NS = 2**62
MAX_DURATION_US = 1e12  # Eleven days.
_BLOCK_BYTES = 256 << 10  # Small enough that a block stays in the CPU cache while it is split into cells.
_PLACEHOLDERS = ["", "N/A", "n/a", "#N/A", "None", "----"]
_RATIO_SUFFIXES = ("(%)", "_ratio", "_rate")
_STYLE_SAMPLE_ROWS = 32
_DECIMAL_MARK = re.compile(r"[^,]*\d(,)\d+(?:[eE]\+\d+)?|[^.]*\d(\.)\d+(?:[eE]\+\d+)?")
_ROUNDED_TIME = re.compile(r"\d[.,]?\d{0,13}[eE]\+1\d")  # Such as 1.73641E+15.
_ROUNDED_NS = 1  # The sentinel for such a start time during conversion.


class DictionaryColumn(NamedTuple):
    """A dictionary-encoded text column, in which a placeholder is the empty string."""

    values: Sequence[str]
    codes: Ints  # Each row's index into `values`.


@dataclass
class ExportColumns:
    """The typed columns of the valid rows in `lines`."""

    lines: LineBlock
    delimiter: str
    number_style: str
    column_indexes: dict[str, int]
    row: Ints  # Index into `lines`.
    start_ns: Ints  # 0 where unknown.
    is_start_missing: Mask  # The cell is a placeholder or 0, as opposed to a rounded time.
    numbers: dict[str, Floats]  # NaN for a placeholder.
    texts: dict[str, DictionaryColumn]

    def get_text_column(self, name: str) -> DictionaryColumn:
        return self.texts.get(name) or DictionaryColumn([""], np.zeros(len(self.row), np.int64))

    def get_integer_column(self, name: str, default: int) -> Ints:
        values = self.numbers.get(name, np.full(len(self.row), default))
        return np.where(np.isnan(values), default, values).astype(np.int64)

    def get_raw_cells(self, rows: Ints) -> dict[str, Sequence[str]]:
        """Return the unconverted cells of `rows`, by column name."""
        texts = self.lines.split_lines()
        split = (_split_line(texts[index], self.delimiter) for index in self.row[rows].tolist())
        padding = [""] * (max(self.column_indexes.values()) + 1)
        cells = [row + padding[len(row) :] for row in split]
        return {name: [row[column_index] for row in cells] for name, column_index in self.column_indexes.items()}


def detect_number_style(reader: CsvReader, lines: LineBlock) -> str:
    """Return the delimiter that goes with the start times' decimal mark: `;` for a comma, `,` for a point.

    The result is empty if the first of `lines` have no start time with a fraction.
    """
    index = get_column_indexes(reader.keys)[START]
    for line in itertools.islice(io.StringIO(lines.text[:_BLOCK_BYTES]), _STYLE_SAMPLE_ROWS):
        if match := _DECIMAL_MARK.fullmatch("".join(_split_line(line, reader.delimiter)[index : index + 1]).strip()):
            return ";" if match[1] else ","
    return ""


def read_table(
    reader: CsvReader,
    lines: LineBlock,
    style: str,
    numbers: Collection[str],
    texts: Collection[str],
    output: ParserOutput,
) -> ExportColumns:
    """Convert the start time and those of the columns `numbers` and `texts` that the file has.

    `style` is the file's result of `detect_number_style`. Invalid rows are rejected in `output`.
    """
    indexes = get_column_indexes(reader.keys)
    numbers, texts = [name for name in numbers if name in indexes], [name for name in texts if name in indexes]
    row, converted = np.arange(lines.line_count), None
    # Arrow would accept a start time that a spreadsheet rounded to scientific notation.
    if "+" not in lines.text or not ("E+1" in lines.text or "e+1" in lines.text):
        layout = _Layout(reader.delimiter, "," if style == ";" else ".", len(reader.names), indexes)
        with suppress(pa.ArrowInvalid):
            converted = _convert_csv(lines.text, layout, numbers, texts, _BLOCK_BYTES)
    if converted is None or not _is_valid(converted, lines.line_count):
        row, text = _normalize_rows(reader, lines, style, numbers, texts, output)
        names = [START, *numbers, *texts]
        layout = _Layout(",", ".", len(names), {name: index for index, name in enumerate(names)})
        converted = _convert_csv(text or "\n", layout, numbers, texts, 4 * len(text) + _BLOCK_BYTES)
    start_ns, is_missing = np.where(converted.start_ns > _ROUNDED_NS, converted.start_ns, 0), converted.start_ns <= 0
    return ExportColumns(
        lines, reader.delimiter, style, indexes, row, start_ns, is_missing, converted.numbers, converted.texts
    )


class _Layout(NamedTuple):
    delimiter: str
    decimal_mark: str
    column_count: int
    indexes: dict[str, int]


class _ConvertedColumns(NamedTuple):
    start_ns: Ints  # -1 for a placeholder, or a value beyond 64 bits.
    numbers: dict[str, Floats]
    texts: dict[str, DictionaryColumn]


def _convert_csv(
    text: str, layout: _Layout, numbers: list[str], texts: list[str], block_bytes: int
) -> _ConvertedColumns:
    """Convert CSV `text` without a header. Raises `ArrowInvalid` for a bad cell or a row over `block_bytes`."""
    pa.enable_signal_handlers(False)
    pa.set_io_thread_count(1)
    pool = pa.system_memory_pool()  # The default pool keeps freed memory.
    data = text.encode()
    # Arrow's I/O thread releases the buffer, possibly at interpreter exit, so Python must not own it.
    buffer = pa.allocate_buffer(len(data), pool)
    memoryview(buffer).cast("B")[:] = data
    # A float resolves only 0.25 us in a Unix time; a decimal with scale 3 stores integer nanoseconds.
    types = {START: pa.decimal128(22, 3)} | dict.fromkeys(numbers, pa.float64())
    types |= dict.fromkeys(texts, pa.dictionary(pa.int32(), pa.string()))
    types_by_index = {str(layout.indexes[name]): arrow_type for name, arrow_type in types.items()}
    table = arrow_csv.read_csv(
        buffer,
        arrow_csv.ReadOptions(
            column_names=list(map(str, range(layout.column_count))), use_threads=False, block_size=block_bytes
        ),
        arrow_csv.ParseOptions(delimiter=layout.delimiter),
        arrow_csv.ConvertOptions(
            column_types=types_by_index,
            include_columns=list(types_by_index),
            null_values=_PLACEHOLDERS,
            decimal_point=layout.decimal_mark,
            check_utf8=False,
        ),
        memory_pool=pool,
    )
    if not table.num_rows:
        empty = np.zeros(0, np.int64)
        return _ConvertedColumns(
            empty, dict.fromkeys(numbers, np.zeros(0)), dict.fromkeys(texts, DictionaryColumn([], empty))
        )
    columns = {name: column.chunk(0) for name, column in zip(types, table.combine_chunks(pool).columns, strict=True)}
    low, high = np.frombuffer(columns[START].buffers()[1], np.int64, 2 * table.num_rows).reshape(-1, 2).T
    is_unknown = high != 0
    if columns[START].null_count:
        is_unknown |= columns[START].is_null().to_numpy(zero_copy_only=False)
    return _ConvertedColumns(
        np.where(is_unknown, -1, low),
        {name: columns[name].to_numpy(zero_copy_only=False) for name in numbers},
        {name: _convert_dictionary(columns[name]) for name in texts},
    )


def _convert_dictionary(column: Any) -> DictionaryColumn:
    return DictionaryColumn(
        [_normalize_text(value) for value in column.dictionary.to_pylist()], column.indices.to_numpy().astype(np.int64)
    )


def _is_valid(columns: _ConvertedColumns, row_count: int) -> bool:
    """Return whether `columns` has `row_count` rows, and every value is in range."""
    return (
        len(columns.start_ns) == row_count
        and bool(((columns.start_ns >= 0) & (columns.start_ns < MAX_START_NS)).all())
        and all(_is_in_range(name, values) for name, values in columns.numbers.items())
    )


def _is_in_range(name: str, values: Floats) -> bool:
    """Return whether all `values` are valid for column `name`: a bounded duration, an exact integer, or not
    infinite.
    """
    if name == DURATION:
        return bool((np.abs(values) <= MAX_DURATION_US).all())
    if name in INTEGER_COLUMNS:
        return not ((np.abs(values) > 2**53) | (np.floor(values) < values)).any()
    return not np.isinf(values).any()


def _normalize_rows(
    reader: CsvReader, lines: LineBlock, style: str, numbers: list[str], texts: list[str], output: ParserOutput
) -> tuple[Ints, str]:
    """Return the indexes of the valid rows in `lines`, and a standard CSV of their start, `numbers` and `texts`."""
    indexes, normalized, row_indexes = get_column_indexes(reader.keys), io.StringIO(), []
    writer = csv.writer(normalized)
    parsers = [(START, _normalize_start), *((name, get_number_parser(name)) for name in numbers)]
    for row_index, text in enumerate(lines.split_lines()):
        line = lines.first + row_index
        if (cells := reader.align_cells(output, line, _split_line(text, reader.delimiter))) is None:
            continue
        values: list[object] = []
        for name, parse in parsers:
            try:
                values.append(parse(cells[indexes[name]], style))
            except ValueError as error:
                if name in (START, DURATION, *INTEGER_COLUMNS):
                    reader.reject_row(output, line, f"{name}: {error}")
                    break
                reader.report_once(output, "bad_counter", f"line {line}: {name}: {error}")
                values.append(math.inf)  # Out of range, so the row keeps its duration and loses its counters.
        else:
            if _ROUNDED_TIME.fullmatch(start := cells[indexes[START]]):
                reader.report_once(
                    output,
                    "rounded_times",
                    f"line {line}: start times were rounded to {start}, probably by a spreadsheet; "
                    "durations are read, but busy time and steps need the original file",
                )
            row_indexes.append(row_index)
            writer.writerow([*values, *(cells[indexes[name]] for name in texts)])
    return np.array(row_indexes, np.int64), normalized.getvalue()


def get_number_parser(name: str) -> Callable[[str, str], float | None]:
    """Return the function that parses a cell of column `name`, given the number style."""
    if name == DURATION:
        return parse_duration_us
    if name in (STREAM, TASK):
        return _parse_id
    if name.endswith(_RATIO_SUFFIXES):
        return lambda cell, style: parse_number(convert_percentage(name, cell, style), style)
    return parse_integer if name in INTEGER_COLUMNS else _parse_cycle_count if name.endswith("cycles") else parse_number


def convert_percentage(name: str, cell: str, style: str) -> str:
    """Convert a cell such as `65.8%` to the unit of column `name`. Other cells are returned unchanged."""
    if not (name.endswith(_RATIO_SUFFIXES) and (cell := cell.strip()).endswith("%")):
        return cell
    percent = normalize_number(cell[:-1], style)
    return percent if name.endswith("(%)") else f"{Decimal(percent).scaleb(-2):f}"


def _parse_id(cell: str, style: str) -> float | None:
    """Parse a stream or task id. An invalid one is None, so that the row still counts."""
    with suppress(ValueError):
        return parse_integer(cell, style)
    return None


def _parse_cycle_count(cell: str, style: str) -> float | None:
    """Parse a cycle count. Unlike `parse_integer` it accepts any size, because the vendor prints impossible counts."""
    if is_placeholder(cell):
        return None
    return parse_number(normalize_number(cell, style, is_integer=True))


def parse_duration_us(cell: str, style: str) -> float:
    """Parse a duration in microseconds. The exporter writes a negative one for a task that has no end."""
    value = parse_number(cell, style)
    if value is None or abs(value) > MAX_DURATION_US:
        raise ValueError(f"{cell[:40]!r} is not a duration")
    return value


def _normalize_start(cell: str, style: str) -> str:
    """Return the start time in microseconds with three decimals. It is -1 for a placeholder."""
    if is_placeholder(cell):
        return "-1"
    plain = normalize_number(cell, style)
    if not 0 <= float(plain) * 1000 < MAX_START_NS:
        raise ValueError(f"{cell[:40]!r} is not a time in microseconds")
    start_ns = _ROUNDED_NS if _ROUNDED_TIME.fullmatch(cell) else math.floor(Decimal(plain) * 1000)
    return f"{start_ns // 1000}.{start_ns % 1000:03d}"


def _split_line(line: str, delimiter: str) -> list[str]:
    """Split `line` with the same quote handling as pyarrow, so that both conversion paths agree on a row."""
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _normalize_text(cell: str) -> str:
    text = cell.strip()
    return "" if text in _PLACEHOLDERS else text
