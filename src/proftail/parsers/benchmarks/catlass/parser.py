"""Incrementally parses one tuner file: its CSV or its terminal output."""

import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, ClassVar

from proftail.parsers.base import Discontinuity, FileMatch, Parser, ParserOptions, ParserOutput, ReadStatus
from proftail.parsers.benchmark_result import CSV_SUFFIXES, TEXT_CHUNK_BYTES, create_retraction
from proftail.parsers.benchmarks.catlass import results
from proftail.parsers.benchmarks.catlass.candidates import Gemm, TilingCandidate, is_header, parse_candidate
from proftail.parsers.benchmarks.catlass.terminal import RunStarted, TerminalReader, is_terminal_output
from proftail.parsers.text.csv_reader import CsvReader, CsvRow, find_header
from proftail.parsers.text.lines import LineReader

MAX_CANDIDATES = 100_000  # Per tuner run.

_CSV_STREAM, _LOG_STREAM = "csv", "log"
# Includes the names from log rotation and batch schedulers: `run.log.1`, `tune.o1234`.
_LOG_NAME = re.compile(r"[^.]+|.*\.(log|txt|out|output|stdout|o\d+)([-._]\d+)*", re.IGNORECASE)


class CatlassParser(Parser):
    """Emits one result per GEMM problem, and emits it again whenever the problem gains candidates."""

    SOURCE = results.SOURCE
    READ_BYTES = TEXT_CHUNK_BYTES
    REWRITES = True
    SAVED: ClassVar[Mapping[str, str]] = {
        "csv": "csv",
        "log": "log",
        "rewritten": "is_rewritten",
        "problems": "problems",
        "count": "candidate_count",
        "announced": "announced_count",
        "ended": "has_ended",
        "changed": "changed_problems",
    }

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        super().__init__(run, options)
        self.csv = CsvReader(options.max_line_bytes, is_header, _CSV_STREAM)
        self.log = TerminalReader(options.max_line_bytes, _LOG_STREAM)
        self.is_rewritten = False
        self._start_run(0)

    @classmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        if _LOG_NAME.fullmatch(path.name) and is_terminal_output(read_head()):
            return FileMatch(path, _LOG_STREAM)
        if path.suffix.lower() in CSV_SUFFIXES and find_header(read_head(), is_header):
            return FileMatch(path, _CSV_STREAM)
        return None

    def feed_bytes(self, stream: str, data: bytes) -> None:
        self._get_reader(stream).feed_bytes(data)

    def reset_stream(self, stream: str, cause: Discontinuity) -> None:
        self._get_reader(stream).reset_stream(cause)
        if cause is Discontinuity.REWRITE:
            self.is_rewritten = True
            self._start_run(0)

    def drain_output(self, read_status: ReadStatus) -> ParserOutput:
        """Parse the buffered CSV rows and terminal lines. Once all input is read, return the results of the changed
        problems.
        """
        output = ParserOutput(results=[create_retraction(self.SOURCE)] if self.is_rewritten else [])
        self.is_rewritten = False
        for row in self.csv.read_rows(output, read_status):
            self.has_ended = True  # The CSV is written after the last candidate.
            self._add_candidate(output, self.csv, row, self.csv.delimiter)
        for event in self.log.read_events(output):
            if isinstance(event, CsvRow):
                self._add_candidate(output, self.log, event, ",")
            elif isinstance(event, RunStarted):
                self._emit_changed_results(output)
                self._start_run(event.announced_count)
            else:
                self.has_ended = True
                self.changed_problems.update(dict.fromkeys(self.problems))
        if not any(read_status.unread_bytes.values()):  # Ranking after every chunk would be quadratic.
            self._emit_changed_results(output)
        return output

    @property
    def pending_count(self) -> int:
        return self.csv.is_pending

    @property
    def buffered_bytes(self) -> int:
        return self.csv.buffered_bytes + self.log.buffered_bytes + 300 * self.candidate_count

    def get_empty_reason(self) -> str:
        return "it is output of the CATLASS tuner with no finished candidate"

    def _get_reader(self, stream: str) -> LineReader:
        return self.csv if stream == _CSV_STREAM else self.log

    def _start_run(self, announced_count: int) -> None:
        """Discard all candidates, and expect `announced_count` new ones, where 0 means unknown."""
        # Candidates by `Gemm` and case id, as plain tuples so that a checkpoint can store them.
        self.problems: dict[tuple[Any, ...], dict[int, tuple[str, float | None]]] = {}
        self.candidate_count = 0
        self.announced_count = announced_count
        self.has_ended = False
        self.changed_problems: dict[tuple[Any, ...], None] = {}

    def _add_candidate(self, output: ParserOutput, reader: LineReader, row: CsvRow, delimiter: str) -> None:
        """Store the candidate of `row` under its GEMM problem and mark that as changed. Reject a malformed row, or one
        beyond `MAX_CANDIDATES`.
        """
        try:
            gemm, (case_id, description, duration) = parse_candidate(row.cells, delimiter)
        except ValueError as error:
            reader.reject_row(output, row.line, str(error))
            return
        if case_id not in self.problems.get(gemm, ()):
            if self.candidate_count >= MAX_CANDIDATES:
                message = f"a run may have at most {MAX_CANDIDATES} candidates"
                reader.reject_row(output, row.line, message, "over_limit")
                return
            self.candidate_count += 1
            output.record_count += 1
        self.problems.setdefault(tuple(gemm), {})[case_id] = description, duration
        self.changed_problems[tuple(gemm)] = None

    def _emit_changed_results(self, output: ParserOutput) -> None:
        """Append a result for each changed problem, and the tuning progress, to `output`. Clear the changed set."""
        changed, self.changed_problems = [Gemm(*fields) for fields in self.changed_problems], {}
        for gemm in changed:
            entries = sorted(self.problems[gemm].items())
            candidates = [TilingCandidate(case_id, *values) for case_id, values in entries]
            output.results.append(results.build_result(gemm, candidates, self.has_ended))
        if changed and self.announced_count:
            progress_ratio = 1.0 if self.has_ended else min(self.candidate_count / self.announced_count, 1.0)
            output.results.append(results.build_progress_result(Gemm(*next(iter(self.problems))), progress_ratio))
