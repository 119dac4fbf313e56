"""Reads a growing CSV file: finds its header and delimiter, then yields its complete rows."""

import csv
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from proftail.parsers.base import Discontinuity, ParserOutput, ReadStatus
from proftail.parsers.text.lines import LineBlock, LineReader, decode_head

MAX_TITLE_LINES = 10  # Non-blank lines allowed above the header.
MAX_COLUMNS = 1024
DELIMITERS = ",;\t|"

HeaderPredicate = Callable[[Sequence[str]], bool]
"""Returns whether a row, given as column keys, is the header of a format."""

# The module's limit is global. Lines and records are limited before they reach it.
csv.field_size_limit(2**31 - 1)


class CsvHeader(NamedTuple):
    names: Sequence[str]  # As written.
    delimiter: str

    @property
    def keys(self) -> list[str]:
        return [normalize_column_name(name) for name in self.names]


def normalize_column_name(name: str) -> str:
    """Normalise the case, character width and spacing of `name`: `Task Duration (us)` becomes `task_duration(us)`."""
    words = unicodedata.normalize("NFKC", name).lower().replace("_", " ").split()
    return "_".join(words).replace("_(", "(")


def split_row(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line`. Raises `csv.Error` for unbalanced quotes."""
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))


def is_blank(line: str) -> bool:
    return re.fullmatch(r'[\s,;|"]*', line) is not None


def parse_header(line: str, is_header: HeaderPredicate) -> CsvHeader | None:
    """Return `line` as a header, split at the first of `DELIMITERS` that satisfies `is_header`, or None."""
    for delimiter in DELIMITERS:
        if 0 < line.count(delimiter) < MAX_COLUMNS:
            try:
                header = CsvHeader(split_row(line, delimiter), delimiter)
            except csv.Error:
                continue
            if is_header(header.keys):
                return header
    return None


def find_header(head: bytes, is_header: HeaderPredicate) -> CsvHeader | None:
    """Return the header if it is among the first terminated lines of `head`, else None."""
    lines: Iterable[str] = (line for line in decode_head(head).split("\n")[:-1] if not is_blank(line))
    for _, line in zip(range(MAX_TITLE_LINES + 1), lines, strict=False):
        if header := parse_header(line, is_header):
            return header
    return None


class CsvRow(NamedTuple):
    line: int  # The number of the row's first line.
    cells: dict[str, str]  # By column key, without surrounding spaces.


class CsvReader(LineReader):
    """A `LineReader` that detects a CSV header. Use either `read_rows` or `read_body`.

    The last row of a quiet file may be unterminated because it was saved that way, or because its last cell is partly
    written. Unless `is_noncritical` accepts that cell's column key, the row is buffered until it is overdue.
    """

    SAVED: ClassVar[Mapping[str, str]] = {
        **LineReader.SAVED,
        "names": "names",
        "delimiter": "delimiter",
        "titles": "title_line_count",
        "open_row": "open_row",
        "open_line": "open_line",
    }

    def __init__(
        self,
        limit: int,
        is_header: HeaderPredicate,
        stream: str = "",
        is_noncritical: Callable[[str], bool] = lambda key: not key,
        no_header_message: str = "no header of a supported format in the first lines",
    ) -> None:
        self._no_header_message = no_header_message
        self.is_header = is_header
        self._is_noncritical = is_noncritical
        super().__init__(limit, stream)

    def reset_stream(self, cause: Discontinuity) -> None:
        """Discard the partial row. After a rewrite, also forget the header and the delimiter."""
        super().reset_stream(cause)
        if cause is Discontinuity.REWRITE:
            self.names: list[str] = []
            self.delimiter = ","
            self.title_line_count = 0
        self.open_row = ""  # Lines of a row whose quoted cell is still open.
        self.open_line = 0

    @property
    def header(self) -> CsvHeader | None:
        return CsvHeader(self.names, self.delimiter) if self.names else None

    @property
    def keys(self) -> list[str]:
        return CsvHeader(self.names, self.delimiter).keys

    def read_body(self, output: ParserOutput, progress: ReadStatus) -> LineBlock:
        """Return the new lines below the header."""
        if self.names:
            return self.read_lines(output, progress)
        lines = self._skip_to_header(output, self.take_lines(output, self.is_at_end(progress)))
        # Whether an unterminated last row is complete can be decided only now that the header is known.
        return lines.append_block(self.read_lines(output, progress))

    @property
    def buffered_bytes(self) -> int:
        return super().buffered_bytes + sys.getsizeof(self.open_row)

    def is_complete_record(self, line: str, is_overdue: bool) -> bool:
        if not (cells := self._split_complete_row(self.open_row + line)):
            return False
        return is_overdue or bool(cells[-1] or not self.names[-1])

    def is_last_cell_noncritical(self) -> bool:
        return self._is_noncritical(self.keys[-1])

    def read_rows(self, output: ParserOutput, progress: ReadStatus) -> Iterator[CsvRow]:
        """Yield the new rows, whose cells may span lines. Blank rows and repeated headers are skipped.

        A row with unbalanced quotes or the wrong cell count is rejected, and parsing continues. The caller must exhaust
        the iterator, which is lazy so that the file's first invalid row is the one reported.
        """
        lines = self.read_body(output, progress)
        keys = self.keys
        is_overdue = progress.overdue and not progress.unread_bytes.get(self.stream)
        for line, cells in self._split_records(output, lines, self.is_at_end(progress), is_overdue):
            if aligned_cells := self.align_cells(output, line, cells):
                yield CsvRow(line, dict(zip(keys, aligned_cells, strict=True)))
        self.is_pending |= bool(self.open_row) and not is_overdue

    def align_cells(self, output: ParserOutput, line: int, cells: list[str]) -> list[str] | None:
        """Return one stripped cell per column, or None if the row is blank, repeats the header or is rejected."""
        cells, width = [*map(str.strip, cells)], len(self.names)
        if not any(cells) or cells == [*map(str.strip, self.names)]:
            return None
        if len(cells) == width:
            return cells
        if any(cells[width:]) or any(name.strip() for name in self.names[len(cells) :]):
            self.reject_row(output, line, f"{len(cells)} cells, but the header has {width}")
            return None
        return cells[:width] + [""] * (width - len(cells))

    def split_or_reject(self, output: ParserOutput, line: int, text: str) -> list[str]:
        """Return the cells of the single-line row `text`, or an empty list if it is rejected."""
        try:
            return split_row(text, self.delimiter)
        except csv.Error as error:
            self.reject_row(output, line, f"broken quotes ({error})")
            return []

    def _split_complete_row(self, text: str) -> list[str]:
        """Return the cells of `text` if there is exactly one per column, else an empty list."""
        try:
            cells = split_row(text, self.delimiter)
        except csv.Error:
            return []
        return cells if len(cells) == len(self.names) else []

    def _skip_to_header(self, output: ParserOutput, lines: LineBlock) -> LineBlock:
        """Find the header in `lines`, store its names and delimiter, and return the lines after it. Report a file
        without a header in its first `MAX_TITLE_LINES` lines.
        """
        texts = lines.split_lines()
        for index, text in enumerate(texts):
            if self.title_line_count > MAX_TITLE_LINES:
                self.report_once(output, "no_header", self._no_header_message)
                output.skipped_bytes["no_header"] += sum(len(text) + 1 for text in texts[index:])
                break
            if header := parse_header(text, self.is_header):
                self.names, self.delimiter = list(header.names), header.delimiter
                body_lines = texts[index + 1 :]
                return LineBlock(lines.first + index + 1, "\n".join([*body_lines, ""]), len(body_lines))
            self.title_line_count += not is_blank(text)
        return LineBlock(self.line, "", 0)

    def _split_records(
        self, output: ParserOutput, new_lines: LineBlock, final: bool, is_overdue: bool
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line number and the cells of each record. One with an open quote is buffered in
        `open_row`.
        """
        may_wait = not (final or is_overdue) and len(self.open_row) + len(new_lines.text) <= self.limit
        if self.open_row and may_wait and '"' not in new_lines.text:
            self.open_row += new_lines.text
            return
        buffered_lines = LineBlock(self.open_line, self.open_row, self.open_row.count("\n"))
        lines = buffered_lines.append_block(new_lines) if self.open_row else new_lines
        self.open_row = ""
        texts = [text + "\n" for text in lines.split_lines()]
        # `csv.reader` consumes the extra line only while a quoted cell is still open.
        reader = csv.reader([*texts, ""], delimiter=self.delimiter, skipinitialspace=True, strict=True)
        while (start := reader.line_num) < len(texts):
            try:
                yield lines.first + start, next(reader)
            except csv.Error:
                invalid_lines = texts[start : reader.line_num]
                is_open = reader.line_num > len(texts)
                # A cell that is still being written contains no complete rows.
                is_stray = final or (is_overdue and any(map(self._split_complete_row, invalid_lines)))
                if is_open and not is_stray and sum(map(len, invalid_lines)) <= self.limit:
                    self.open_line, self.open_row = lines.first + start, "".join(invalid_lines)
                    return
                # A stray quote consumed these lines. Parsing each separately keeps the cost linear.
                for line, text in enumerate(invalid_lines, lines.first + start):
                    yield line, self.split_or_reject(output, line, text)
