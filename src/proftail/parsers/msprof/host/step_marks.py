"""Parses the steps that the host marked: in torch_npu's trace, as mstx ranges, or in torch_npu's export."""

import csv
import re
import struct

import numpy as np

from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Ints
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof import files, layouts
from proftail.parsers.msprof.framing import MAX_TICK, RecordFramer, select_records
from proftail.parsers.state import Stateful
from proftail.parsers.text.lines import decode_head

STEP_STREAMS = (files.OP_RANGES, files.OP_MARKS, files.KERNEL_DETAILS, files.MSTX)
MAX_STEPS = 65_536  # The latest are kept.

# torch_npu's records have no magic number and a variable length, so they are matched by content: a kind and a length, a
# fixed part, and a first field with its id and length.
_STEP_NAME = re.compile(rb"ProfilerStep#([0-9]{1,9})")
_RANGE_HEAD = struct.Struct("<HI2q42xHI")
_RANGE_KIND, _RANGE_NAME = 1, 2
_MARK_HEAD = layouts.RecordLayout(52, "size:I@2 time:q@6 category:Q@14 id:q@22 field:H@46 length:I@48")
_MARK_KIND, _MARK_NAME, _ENQUEUED, _DEQUEUED = 2, 1, 0, 3

_MSTX_TEXT = re.compile(rb"(?:ProfilerStep#|step )([0-9]{1,9})\0")
_MSTX_RANGE = 2
_MAX_LINE_BYTES = 1 << 20
_MICROSECONDS = re.compile(r"\s*([0-9]{1,16})(?:\.([0-9]*))?\s*")


class StepRanges(ColumnTable):
    number = IntColumn()
    times = IntColumn(2)  # Its begin and end.
    mark = IntColumn()  # The id of an mstx range.
    # Operators pass through a queue. These are the id of the last one enqueued before each of `times`, and the time at
    # which it was dequeued.
    queued = IntColumn(2)
    launched = IntColumn(2)


class HostStepMarks(Stateful):
    """The host-side step marks of a run, by source."""

    SAVED = ("traced", "mstx", "exported", "export_columns")

    def __init__(self) -> None:
        self.traced, self.mstx = StepRanges(), StepRanges()
        self.exported: dict[int, list[int]] = {}  # First start and last end, as Unix nanoseconds.
        self.export_columns: list[int] = []

    def feed_bytes(self, stream: str, data: bytes, framer: RecordFramer, output: ParserOutput) -> None:
        """Parse the step marks in `data` according to `stream`. The export is ignored once there are traced steps."""
        if stream == files.MSTX:
            self._add_mstx(data, framer, output)
        elif stream == files.OP_RANGES:
            framer.carry = self._add_traced(framer.carry + data)
        elif stream == files.OP_MARKS:
            framer.carry = self._add_queue_marks(framer.carry + data)
        elif not len(self.traced):  # The export's steps derive from the traced ones.
            lines, _, tail = (framer.carry + data).rpartition(b"\n")
            framer.carry = tail[:_MAX_LINE_BYTES]
            self._add_exported(decode_head(lines))

    def _add_traced(self, data: bytes) -> bytes:
        """Add the traced steps in `data`, and return its tail, which may contain a partial record."""
        new_ranges: list[tuple[int, ...]] = []
        for name in _STEP_NAME.finditer(data, _RANGE_HEAD.size):
            *head, length = _RANGE_HEAD.unpack_from(data, name.start() - _RANGE_HEAD.size)
            kind, _, begin, end, field = head
            if (kind, field, length) == (_RANGE_KIND, _RANGE_NAME, len(name[0])):
                new_ranges.append((int(name[1]), begin, end, 0))
        self.traced = _add_ranges(self.traced, new_ranges)
        return data[-2 * _RANGE_HEAD.size :]

    def _add_queue_marks(self, data: bytes) -> bytes:
        """Update the steps' launch bounds from the queue marks in `data`, and return its tail.

        An operator that is enqueued within a step may be launched after the step ends.
        """
        if len(self.traced) and len(data) >= _MARK_HEAD.size:
            heads = np.ndarray(len(data) - _MARK_HEAD.size + 1, _MARK_HEAD.dtype, data, strides=1)
            first_bytes = np.frombuffer(data, np.uint8, len(heads))
            marks = heads[np.flatnonzero(first_bytes == _MARK_KIND)]
            is_mark = marks["size"] == marks["length"] + _MARK_HEAD.size - 6
            marks = marks[is_mark & (marks["field"] == _MARK_NAME)]
            enqueued, dequeued = (marks[marks["category"] == category] for category in (_ENQUEUED, _DEQUEUED))
            steps = self.traced
            _update_maxima(steps.queued, steps.times, enqueued["time"], enqueued["id"])
            _update_maxima(steps.launched, steps.queued, dequeued["id"], dequeued["time"])
        return data[-_MARK_HEAD.size :]

    def _add_mstx(self, data: bytes, framer: RecordFramer, output: ParserOutput) -> None:
        """Add the mstx ranges in `data` whose text names a step to `mstx`."""
        records = framer.split_records(data, layouts.MSTX, output)
        may_be_step = np.isin(records["text"][:, 0], list(b"Ps")) & (records["segment"] == 0)
        new_ranges = []
        for record in select_records(records, may_be_step & (records["event"] == _MSTX_RANGE)):
            if name := _MSTX_TEXT.match(record["text"].tobytes()):
                fields = (int(record[field]) for field in ("begin", "end", "mark"))
                new_ranges.append((int(name[1]), *fields))
        self.mstx = _add_ranges(self.mstx, new_ranges)

    def _add_exported(self, text: str) -> None:
        """Extend the spans in `exported` with the step, start and duration of each CSV row in `text`."""
        for line in text.splitlines():
            try:
                cells = next(csv.reader([line]))
                if not self.export_columns:
                    names = ("Step Id", "Start Time(us)", "Duration(us)")
                    self.export_columns = [cells.index(name) for name in names]
                    continue
                step, *times = (cells[column] for column in self.export_columns)
                number, (start, duration) = int(step[:9]), map(_parse_nanoseconds, times)
            except csv.Error, ValueError, IndexError:
                continue  # The row has no step. The export's parser reports corrupt rows.
            if number in self.exported or len(self.exported) < MAX_STEPS:
                span = self.exported.setdefault(number, [start, start])
                span[:] = min(span[0], start), max(span[1], start + duration)


def _parse_nanoseconds(microseconds: str) -> int:
    """Convert the decimal text `microseconds` exactly to nanoseconds. Raises `ValueError`."""
    if not (parts := _MICROSECONDS.fullmatch(microseconds)) or int(parts[1]) * 1000 > MAX_TICK:
        raise ValueError(f"invalid time in microseconds: {microseconds!r}")
    return int(parts[1] + (parts[2] or "").ljust(3, "0")[:3])


def _add_ranges(ranges: StepRanges, new_ranges: list[tuple[int, ...]]) -> StepRanges:
    """Return `ranges` with the valid `new_ranges` added. For a duplicate step number, the first range is kept."""
    new_ranges = [
        step_range
        for step_range in new_ranges
        if 0 < step_range[1] <= step_range[2] < MAX_TICK and step_range[3] < MAX_TICK
    ]
    if not new_ranges:
        return ranges
    number, begin, end, mark = np.array(new_ranges).T
    ranges += StepRanges.from_columns(len(new_ranges), number=number, times=[begin, end], mark=mark)
    return ranges[np.unique(ranges.number, return_index=True)[1]][-MAX_STEPS:]


def _update_maxima(maxima: Ints, limits: Ints, keys: Ints, values: Ints) -> None:
    """Raise each of `maxima` in place to the largest of `values` whose key is at most its limit."""
    order = np.argsort(keys, kind="stable")
    running = np.maximum.accumulate(np.append(0, values[order]))
    np.maximum(maxima, running[np.searchsorted(keys[order], limits, "right")], out=maxima)
