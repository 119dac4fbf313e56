"""Incrementally parses a TTK result file, which gains one row per case and is truncated by a rerun."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import PurePath
from typing import ClassVar

from proftail.parsers.base import Discontinuity, FileMatch, Parser, ParserOptions, ParserOutput, ReadStatus
from proftail.parsers.benchmark_result import CSV_SUFFIXES, TEXT_CHUNK_BYTES, create_retraction
from proftail.parsers.benchmarks.ttk.cases import CaseReader
from proftail.parsers.benchmarks.ttk.layouts import is_header
from proftail.parsers.benchmarks.ttk.results import SOURCE, CaseResult
from proftail.parsers.text.csv_reader import CsvReader, find_header

_STREAM = "results"


class TtkParser(Parser):
    SOURCE = SOURCE
    READ_BYTES = TEXT_CHUNK_BYTES
    REWRITES = True
    SAVED: ClassVar[Mapping[str, str]] = {"reader": "reader", "rewritten": "is_rewritten", "rows": "row_count"}

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        super().__init__(run, options)
        self.reader = CsvReader(options.max_line_bytes, is_header, _STREAM)
        self.is_rewritten = False
        self.row_count = 0

    @classmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        if path.suffix.lower() in CSV_SUFFIXES and find_header(read_head(), is_header):
            return FileMatch(path, _STREAM)
        return None

    def feed_bytes(self, stream: str, data: bytes) -> None:
        self.reader.feed_bytes(data)

    def reset_stream(self, stream: str, cause: Discontinuity) -> None:
        self.reader.reset_stream(cause)
        if cause is Discontinuity.REWRITE:
            self.is_rewritten, self.row_count = True, 0

    def drain_output(self, read_status: ReadStatus) -> ParserOutput:
        """Return a result for each buffered row, after a retraction if the file was rewritten. Report invalid rows."""
        output = ParserOutput(results=[create_retraction(SOURCE)] if self.is_rewritten else [])
        self.is_rewritten = False
        case_reader = None
        for line, cells in self.reader.read_rows(output, read_status):
            case_reader = case_reader or CaseReader(cells, self.reader.delimiter)
            self.row_count += 1
            try:
                case = case_reader.parse_summary(cells, default_name := f"row_{self.row_count}")
            except ValueError as error:
                self.reader.reject_row(output, line, str(error))
            else:
                output.results.append(CaseResult(case, partial(case_reader.parse_case, cells, default_name)))
                output.record_count += 1
        return output

    @property
    def pending_count(self) -> int:
        return self.reader.is_pending

    @property
    def buffered_bytes(self) -> int:
        return self.reader.buffered_bytes

    def get_empty_reason(self) -> str:
        return "it is a TTK result file with no finished case"
