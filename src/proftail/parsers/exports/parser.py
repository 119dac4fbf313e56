"""Parses the vendor's `op_summary` and torch_npu's `kernel_details`, which contain the same rows."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import PurePath
from typing import ClassVar

import numpy as np

from proftail.parsers.base import (
    CHUNK_BYTES,
    Discontinuity,
    FileMatch,
    ParserOptions,
    ParserOutput,
    ReadStatus,
    SourceKind,
)
from proftail.parsers.batch import END_OF_TIME, DeviceInfo, Ints
from proftail.parsers.exports import columns
from proftail.parsers.exports.counters import IMPOSSIBLE_COUNTERS, CounterReader, select_counter_columns
from proftail.parsers.exports.coverage import ExportedRanges, parse_slice_number
from proftail.parsers.exports.rows import NEGATIVE_DURATION, TEXT_COLUMNS, TOTAL_ROW, TOTAL_ROW_MESSAGE, ExportRows
from proftail.parsers.exports.steps import ExportStepTracker, build_step_batch
from proftail.parsers.exports.table import detect_number_style, read_table
from proftail.parsers.msprof.framework import FrameworkMetadata
from proftail.parsers.plain_batch import create_plain_batch
from proftail.parsers.sessions import find_capture_directory, get_session_names
from proftail.parsers.state import State
from proftail.parsers.text.csv_reader import CsvReader, find_header
from proftail.parsers.text.lines import LineBlock
from proftail.parsers.text.streams import StreamParser, group_by_device

_VENDOR_NAME = re.compile(r"op_summary(_slice|_\d+)*\.csv")
_OUTPUT_DIRECTORY = "mindstudio_profiler_output"
_RANK_FILE = re.compile(r"profiler_info_(\d{1,6})\.json")
_METADATA_FILE = re.compile(r"profiler_(info(_\d{1,6})?|metadata)\.json")
_NUMERIC_COLUMNS = (
    columns.DEVICE,
    columns.STEP,
    columns.MODEL,
    columns.STREAM,
    columns.TASK,
    columns.DURATION,
    columns.BLOCKS,
)
_BAD_DEVICE = "not one of a host's device ids"
_NO_HEADER = "it has no header with the columns for a name, start time and duration"


class _ExportParser(StreamParser[CsvReader]):
    SOURCE_KIND = SourceKind.EXPORT
    IS_SUMMARY = True
    STATE_VERSION = 3
    SAVED: ClassVar[Mapping[str, str]] = {
        "coverage": "coverage",
        "steps": "steps",
        "counters": "counters",
        "horizons": "horizons",
        "unsorted": "is_unsorted",
        "rank": "rank",
        "unsettled": "has_new_rows",
        "facts": "metadata",
    }

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        super().__init__(run, options)
        self.coverage = ExportedRanges()
        self.steps = ExportStepTracker()
        self.counters = CounterReader()
        self.horizons: dict[int, int] = {}  # By device.
        self.is_unsorted = False  # After out-of-order rows, any start time may still follow.
        self.rank = _find_number_in_path(r"rank_?(\d{1,6})(?!\d)", run)
        self.has_new_rows = False  # Rows were read since the run was last quiet.
        self.metadata = FrameworkMetadata(run)
        self._number_styles: dict[str, str] = {}  # By stream; detected again after a restart.

    @classmethod
    def upgrade_state(cls, state: State, version: int) -> State:
        if version == 2:
            return state | {"counters": state["counters"] | {"vector_cycles_per_us": 0.0}}
        metadata: State = {"unfinished": {}, "rank": None, "cann_version": "", "group_names": {}}
        return state | {"facts": metadata}

    def create_reader(self, stream: str) -> CsvReader:
        limit = self.options.max_line_bytes
        return CsvReader(limit, columns.has_required_columns, stream, columns.is_noncritical, _NO_HEADER)

    def get_read_requests(self, read_status: ReadStatus) -> Mapping[str, int]:
        """Request one file at a time. A user's copy is last, because it may lack rows."""
        unread = [stream for stream, size in read_status.unread_bytes.items() if size]
        return {min(unread, key=_get_read_order): CHUNK_BYTES} if unread else {}

    def feed_bytes(self, stream: str, data: bytes) -> None:
        if match := _RANK_FILE.fullmatch(stream):
            self.rank = int(match[1])
        if _METADATA_FILE.fullmatch(stream):
            self.metadata.feed_bytes(stream, data)
        else:
            super().feed_bytes(stream, data)

    def reset_stream(self, stream: str, cause: Discontinuity) -> None:
        super().reset_stream(stream, cause)
        if cause is Discontinuity.REWRITE:
            self.coverage.mark_rewritten(stream)
            self.steps.closed.clear()
            self._number_styles.pop(stream, None)

    def drain_output(self, read_status: ReadStatus) -> ParserOutput:
        """Return the batches and steps of the buffered rows. Once the files are fully read, advance each device's
        horizon with an empty batch.
        """
        output = ParserOutput()
        for reader in self.readers.values():
            lines = reader.read_body(output, read_status)
            if lines.text:
                self._parse_lines(reader, lines, output)
        is_fully_read = (read_status.quiet or read_status.complete) and not any(read_status.unread_bytes.values())
        self._add_steps(output, is_fully_read)
        if is_fully_read and read_status.complete:
            self.horizons = dict.fromkeys(self.horizons, END_OF_TIME)
        if is_fully_read and (self.has_new_rows or read_status.complete):
            self.has_new_rows = False
            for device in self.horizons:
                self._advance_horizon(device, self.coverage.get_latest_start(device))
                horizon = self.horizons[device]
                output.batches.append(create_plain_batch(self._get_device(device), horizon_ns=horizon))
        return output

    @property
    def pending_count(self) -> int:
        return super().pending_count + max(len(self.steps.open), self.has_new_rows)

    @property
    def columns(self) -> Sequence[str] | None:
        names = [name for r in self.readers.values() for name in columns.get_column_indexes(r.keys)]
        return columns.sort_in_vendor_order(names) if names else None

    def get_empty_reason(self) -> str:
        if not self.readers:
            return "the export is empty"
        if self.columns is None:
            return _NO_HEADER
        return "it lists no kernel that could be read"

    def _parse_lines(self, reader: CsvReader, lines: LineBlock, output: ParserOutput) -> None:
        """Parse `lines` into batches by device in `output`. Drop control tasks, and reject totals and invalid rows."""
        counter_names = select_counter_columns(columns.get_column_indexes(reader.keys))
        style = self._number_styles.get(reader.stream) or detect_number_style(reader, lines)
        self._number_styles[reader.stream] = style
        table = read_table(
            reader, lines, style or reader.delimiter, [*_NUMERIC_COLUMNS, *counter_names], TEXT_COLUMNS, output
        )
        rows = ExportRows(table)
        output.record_count += len(table.row)
        output.dropped_records += Counter(control_task=int(rows.is_control.sum()))
        devices = table.get_integer_column(columns.DEVICE, self._get_default_device(reader.stream))
        for row in table.row[rows.is_total].tolist():
            reader.reject_row(output, lines.first + row, TOTAL_ROW_MESSAGE, TOTAL_ROW)
        is_unassigned = ~(rows.is_control | rows.is_total)
        error_masks = {
            NEGATIVE_DURATION: rows.duration_ns < 0,
            _BAD_DEVICE: (devices < 0) | (devices >= 2**20),
        }
        for message, is_bad in error_masks.items():
            for row in table.row[is_bad & is_unassigned].tolist():
                reader.reject_row(output, lines.first + row, message)
            is_unassigned &= ~is_bad
        for device, row_indexes in group_by_device(devices, is_unassigned, self.horizons):
            is_unassigned[row_indexes] = False
            self._add_rows(reader, rows, counter_names, device, row_indexes, output)
        for row in table.row[is_unassigned].tolist():
            reader.reject_row(output, lines.first + row, _BAD_DEVICE)

    def _add_rows(
        self,
        reader: CsvReader,
        rows: ExportRows,
        counter_names: Sequence[str],
        device: int,
        row_indexes: Ints,
        output: ParserOutput,
    ) -> None:
        """Append the rows at `row_indexes` to `output` as one batch, except those that another export already covered.
        Update the steps and the horizon of `device`.
        """
        is_new = self.coverage.register_rows(reader.stream, device, rows.table.start_ns[row_indexes])
        output.dropped_records += Counter(exported_again=int((~is_new).sum()))
        row_indexes = row_indexes[is_new]
        if not len(row_indexes):
            return
        start_ns, duration_ns = rows.table.start_ns[row_indexes], rows.duration_ns[row_indexes]
        self.steps.add_rows(device, rows.step[row_indexes], start_ns, start_ns + duration_ns)
        self.has_new_rows = True
        self.is_unsorted |= bool((np.diff(start_ns) < 0).any())
        self._advance_horizon(device, 0 if self.is_unsorted else int(start_ns[-1]))
        counters, impossible = self.counters.compute_quotients(
            rows.select_numbers(counter_names, row_indexes), duration_ns / 1000
        )
        output.dropped_records += Counter({IMPOSSIBLE_COUNTERS: int(impossible.sum())})
        batch = rows.build_batch(self._get_device(device), row_indexes, counters, self.horizons[device])
        output.batches.append(batch)

    def _add_steps(self, output: ParserOutput, close_all: bool) -> None:
        for device, spans in self.steps.close_steps(close_all).items():
            output.batches.append(build_step_batch(self._get_device(device), spans, self.horizons[device]))

    def _advance_horizon(self, device: int, horizon_ns: int) -> None:
        self.horizons[device] = max(self.horizons.get(device, 0), horizon_ns)

    def _get_device(self, device_id: int) -> DeviceInfo:
        return self.metadata.annotate_device(DeviceInfo(device_id, rank=self.rank))

    def _get_default_device(self, stream: str) -> int:
        """Return the device for a file without a device column. The rank is a fallback that separates a job's
        devices.
        """
        in_path = _find_number_in_path(r"^device_(\d{1,4})$", self.run / stream)
        return in_path if in_path is not None else self.rank or 0


class OpSummaryParser(_ExportParser):
    SOURCE = "op_summary"

    @classmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        """Match an `op_summary` CSV by its name or header. All those of one capture form one run."""
        if not _VENDOR_NAME.fullmatch(path.name) and "op_name" not in _read_header_keys(path, read_head):
            return None
        renamed = path.parent.parent if path.parent.name == _OUTPUT_DIRECTORY else None
        if (capture := find_capture_directory(path) or renamed) is None:
            return FileMatch(path, path.name, sessions=get_session_names(path))
        # Slices and repeated exports differ only by the timestamp in their names, so they form one run.
        run = capture / _OUTPUT_DIRECTORY / "op_summary"
        return FileMatch(run, str(path.relative_to(capture)), sessions=get_session_names(path))


class KernelDetailsParser(_ExportParser):
    SOURCE = "kernel_details"

    @classmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        """Match a `kernel_details` CSV by its name or header, or a metadata file that belongs to its run."""
        if _METADATA_FILE.fullmatch(path.name):
            # Older exports have no device column, and only these files have the rank.
            run = path.parent / "ASCEND_PROFILER_OUTPUT" / "kernel_details.csv"
        elif path.name == "kernel_details.csv" or "name" in _read_header_keys(path, read_head):
            run = path
        else:
            return None
        return FileMatch(run, path.name, sessions=get_session_names(path))

    @classmethod
    def is_run(cls, streams: Collection[str]) -> bool:
        return not all(map(_METADATA_FILE.fullmatch, streams))


def _read_header_keys(path: PurePath, head: Callable[[], bytes]) -> Sequence[str]:
    """Return the header keys of an export with a non-standard file name, or nothing if the file is no export."""
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        return ()
    header = find_header(head(), columns.has_required_columns)
    return header.keys if header and columns.TASK_TYPE in columns.get_column_indexes(header.keys) else ()


def _get_read_order(stream: str) -> tuple[bool, bool, int, str]:
    """Return a sort key that reads metadata files first, then files with the vendor's name, by slice number."""
    name = PurePath(stream).name
    is_metadata, has_vendor_name = _METADATA_FILE.fullmatch(name), _VENDOR_NAME.fullmatch(name)
    return not is_metadata, not has_vendor_name, parse_slice_number(name) or 0, stream


def _find_number_in_path(pattern: str, path: PurePath) -> int | None:
    """Return the number that `pattern` captures in the deepest of the last four components of `path`, or None."""
    matches = (re.search(pattern, name) for name in reversed(path.parts[-4:]))
    return next((int(match[1]) for match in matches if match), None)
