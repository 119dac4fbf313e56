"""Writes one CSV row per execution, in the vendor's `op_summary` format, in bounded memory."""

import csv
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from itertools import compress
from types import SimpleNamespace
from typing import TextIO

import numpy as np

from proftail.aggregation.core.consumer import Consumer
from proftail.common.escaping import escape_spreadsheet_cell, escape_spreadsheet_column
from proftail.exporters.reports import reorder_buffer
from proftail.exporters.reports.reorder_buffer import ReorderBuffer
from proftail.parsers.batch import END_OF_TIME, Batch, ExecutionKind
from proftail.parsers.tensors import NOT_AVAILABLE

_DURATION_COLUMN = "Task Duration(us)"
_WAIT_COLUMN = "Task Wait Time(us)"
_WAIT_PLACEHOLDER = "\x01"  # Cannot occur in a cell, since control characters are escaped.
EXPORTED_KINDS = (
    ExecutionKind.KERNEL,
    ExecutionKind.COLLECTIVE,
    ExecutionKind.COLLECTIVE_PART,
    ExecutionKind.SCHEDULER,
)

_Row = tuple[int, int, str]  # Start and duration in nanoseconds, and the CSV line.


def merge_headers(run_headers: Iterable[Sequence[str]]) -> list[str]:
    """Return the union of `run_headers`. A new column is inserted after its predecessor in its own run."""
    header: list[str] = []
    for columns in run_headers:
        index = 0
        for column in columns:
            if column not in header:
                header.insert(index, column)
            index = header.index(column) + 1
    if _DURATION_COLUMN in header and _WAIT_COLUMN not in header:
        header.insert(header.index(_DURATION_COLUMN) + 1, _WAIT_COLUMN)
    return header


class CsvDumpWriter(Consumer):
    """Writes executions ordered by run, then device, then start time.

    The header is written with the first row, so input without executions produces no output. `late_row_count` counts
    the rows that arrived after a later row had been written; they are written out of order, not dropped.
    """

    def __init__(self, header: Sequence[str], out: TextIO) -> None:
        self.row_count = 0
        self.late_row_count = 0
        self.unattributed_count = 0
        self._header = header
        self._out = out
        self._devices: dict[int, _DeviceRowWriter] = {}

    def add_batch(self, batch: Batch) -> None:
        """Format `batch` and pass it to its device's writer, which orders the rows. The header precedes the first
        row.
        """
        if batch.device.id not in self._devices:
            self._devices[batch.device.id] = _DeviceRowWriter()
        rows = self._format_rows(batch)
        if rows and not self.row_count:
            self._out.writelines(_format_csv_lines([map(escape_spreadsheet_cell, self._header)]))
        self.row_count += len(rows)
        self._devices[batch.device.id].add_rows(rows, batch.horizon_ns)
        # After this many rows every device of the run has appeared, so the lowest id can write directly to the output.
        devices = self._devices.values()
        is_long_run = sum(device.written_row_count for device in devices) > reorder_buffer.MAX_BUFFERED_ROWS
        if is_long_run and all(device.sink is not self._out for device in devices):
            self._devices[min(self._devices)].redirect_output(self._out)

    def finish_run(self) -> None:
        """Write every device's remaining rows to the output, in device order, and count the late rows."""
        for device in self._devices.values():
            device.add_rows([], END_OF_TIME)
        for _, device in sorted(self._devices.items()):
            device.redirect_output(self._out)
            self.late_row_count += device.late_row_count
        self._devices.clear()

    def _format_rows(self, batch: Batch) -> list[_Row]:
        """Return the rows for the executions of `batch` in `EXPORTED_KINDS`, and count its unattributed tasks."""
        kinds = [batch.ops[op].kind for op in batch.op.tolist()]
        self.unattributed_count += kinds.count(ExecutionKind.UNATTRIBUTED)
        is_exported = [kind in EXPORTED_KINDS for kind in kinds]
        if not any(is_exported):
            return []
        if not (cells := batch.cells()):  # Such as a fused operator's communication.
            return []
        columns = [
            escape_spreadsheet_column(cells[name])
            if name in cells
            else [_WAIT_PLACEHOLDER if name == _WAIT_COLUMN else NOT_AVAILABLE] * len(is_exported)
            for name in self._header
        ]
        lines = _format_csv_lines(zip(*columns, strict=True))
        rows = zip(batch.start_ns.tolist(), batch.duration_ns.tolist(), lines, strict=True)
        return list(compress(rows, is_exported))


class _DeviceRowWriter:
    """The reorder buffer of one device, which drains into a temporary file until redirected."""

    def __init__(self) -> None:
        self.sink: TextIO = tempfile.TemporaryFile("w+", encoding="utf-8", newline="")  # noqa: SIM115
        self.written_row_count = 0
        self.late_row_count = 0
        self._buffer = ReorderBuffer(np.empty(0, object), np.concatenate)
        self._latest_start_ns = 0
        self._previous_end_ns = END_OF_TIME

    def add_rows(self, rows: list[_Row], horizon_ns: int) -> None:
        """Buffer `rows`, then write the rows that start before `horizon_ns`, with their wait times filled in."""
        self._buffer.add_rows(np.fromiter(rows, object), np.array([row[0] for row in rows], np.int64))
        lines = []
        # Ties are ordered by duration.
        for start_ns, duration_ns, line in sorted(self._buffer.release_rows(horizon_ns)):
            wait_ns = max(start_ns - self._previous_end_ns, 0)
            lines.append(line.replace(_WAIT_PLACEHOLDER, f"{wait_ns / 1000:.3f}" if wait_ns else "0"))
            self.late_row_count += start_ns < self._latest_start_ns
            self._latest_start_ns = max(start_ns, self._latest_start_ns)
            self._previous_end_ns = start_ns + duration_ns
        self.sink.write("".join(lines))
        self.written_row_count += len(lines)

    def redirect_output(self, out: TextIO) -> None:
        """Copy the temporary file to `out`, and write all further rows there."""
        if self.sink is not out:
            with self.sink as spool:
                spool.seek(0)
                shutil.copyfileobj(spool, out)
            self.sink = out


def _format_csv_lines(rows: Iterable[Iterable[str]]) -> list[str]:
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append), lineterminator="\n").writerows(rows)
    return lines
