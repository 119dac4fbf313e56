"""Parses the tuner's terminal output: one block per candidate, then the top ten as CSV."""

import re
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

from proftail.parsers.base import Discontinuity, ParserOutput
from proftail.parsers.benchmarks.catlass.candidates import is_header
from proftail.parsers.text.csv_reader import MAX_COLUMNS, CsvRow, normalize_column_name
from proftail.parsers.text.lines import LineReader, decode_head

_FIRST_LINES = re.compile(r"case_id : \d+ *\n *task_duration\(us\) : ")
_ANNOUNCEMENT = re.compile(r"\[INFO \] Initializing (\d{1,9}) operations")
_MAX_LINE_LENGTH = 4096  # Longer lines come from another program.


class RunStarted(NamedTuple):
    """Event for the start of a tuner run. A log can contain several runs."""

    announced_count: int  # The number of candidates that the run will try, or 0 if it was not printed.


class RunEnded(NamedTuple):
    """Event for the start of the final table, which follows a run's last candidate."""


def is_terminal_output(head: bytes) -> bool:
    return _FIRST_LINES.search(decode_head(head)) is not None


class TerminalReader(LineReader):
    """Parses only terminated lines, because redirected output can stop in the middle of a number."""

    SAVED: ClassVar[Mapping[str, str]] = {
        **LineReader.SAVED,
        "block": "block",
        "block_line": "block_line",
        "columns": "columns",
        "announced": "is_run_announced",
    }

    def reset_stream(self, cause: Discontinuity) -> None:
        super().reset_stream(cause)
        self.block: dict[str, str] = {}
        self.block_line = 0
        self.columns: list[str] = []  # The final table's column keys; empty outside that table.
        self.is_run_announced = False  # A run has started and has no block yet.

    def read_events(self, output: ParserOutput) -> Iterator[CsvRow | RunStarted | RunEnded]:
        """Yield run events and each candidate's cells (twice for the top ten). Other programs' lines are skipped."""
        lines = self.take_lines(output)
        for line_number, line in enumerate(map(str.strip, lines.split_lines()), lines.first):
            if len(line) > _MAX_LINE_LENGTH:
                continue
            if match := _ANNOUNCEMENT.search(line):
                self._discard_block(output)
                self.is_run_announced = True
                yield RunStarted(int(match[1]))
            elif line.startswith(("====", "case_id : ")):
                self._discard_block(output)
                yield from self._begin_block(line_number, line)
            elif self.block:
                yield from self._continue_block(line)
            else:
                yield from self._parse_final_table_line(output, line_number, line)

    def _discard_block(self, output: ParserOutput) -> None:
        """Reject any open candidate block as truncated, and leave the final table."""
        if self.block:
            self.reject_row(output, self.block_line, "this candidate's block is truncated")
        self.block, self.columns = {}, []

    def _begin_block(self, line_number: int, line: str) -> Iterator[RunStarted]:
        """Open a candidate block at a `case_id` line. Yield `RunStarted` for case 1 if no run was announced."""
        if case_id := line.partition(" : ")[2]:
            if case_id == "1" and not self.is_run_announced:
                yield RunStarted(0)
            self.block, self.block_line, self.is_run_announced = {"case_id": case_id}, line_number, False

    def _continue_block(self, line: str) -> Iterator[CsvRow]:
        """Add a `key : value` line to the open block, or yield the block as a row at a blank line."""
        key, separator, value = f"{line} ".partition(" : ")
        if not line:
            block, self.block = self.block, {}
            yield CsvRow(self.block_line, block)
        elif separator and re.fullmatch(r"[\w()]+", key) and len(self.block) < MAX_COLUMNS:
            self.block[normalize_column_name(key)] = value.strip()

    def _parse_final_table_line(self, output: ParserOutput, line_number: int, line: str) -> Iterator[CsvRow | RunEnded]:
        """Parse one line of the final "Top 10" table. Yield `RunEnded` for its title and a `CsvRow` for a data row, and
        store its header in `columns`.
        """
        cells = line.split(",")
        if line == "Top 10:":
            yield RunEnded()
        elif line.startswith("case_id,") and is_header(keys := list(map(normalize_column_name, cells))):
            self.columns = keys
        elif not (self.columns and cells[0].isdigit()):
            self.columns = []
        elif len(cells) == len(self.columns):
            yield CsvRow(line_number, dict(zip(self.columns, cells, strict=True)))
        else:
            self.reject_row(output, line_number, f"{len(cells)} cells, but the header has {len(self.columns)}")
