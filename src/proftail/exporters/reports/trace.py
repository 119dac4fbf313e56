"""A streaming writer of the JSON Trace Event Format, which Perfetto and Chromium read."""

import json
from functools import lru_cache
from typing import NamedTuple, TextIO

from proftail.aggregation.core.names import sanitize_label

MAX_ROWS_PER_TRACK = 64


class TraceSlice(NamedTuple):
    """A named time interval on a track."""

    category: str
    name: str
    start_ns: int  # Unix time.
    duration_ns: int
    arguments: str = "{}"  # A JSON object from `encode_arguments`.


class TraceTrack(NamedTuple):
    """A named group of rows in a process of the trace."""

    process: str
    name: str
    sort_index: int  # Orders the tracks of one process.


def encode_arguments(**values: object) -> str:
    """Return a JSON object of the `values` that are neither None nor empty."""
    return json.dumps({key: value for key, value in values.items() if value not in (None, "")})


class TraceWriter:
    """Writes trace events to `out`. Times are relative to `origin_ns`, because readers parse them as floats, which are
    too imprecise for Unix time.
    """

    def __init__(self, out: TextIO, origin_ns: int) -> None:
        self._out = out
        self.origin_ns = origin_ns
        self.shift_ns = 0  # Added to the times of the slices that follow, to align their host's clock.
        self._process_ids: dict[str, int] = {}
        self._thread_fields: dict[tuple[TraceTrack, int], str] = {}
        self._open_slices: dict[TraceTrack, list[list[int]]] = {}  # For each row, the end times of its open slices.
        self._flow_count = 0
        metadata = {"origin_unix_ns": str(origin_ns)}
        out.write(f'{{"displayTimeUnit":"ns","otherData":{json.dumps(metadata)},"traceEvents":[')
        self._separator = "\n"

    def add_slice(self, track: TraceTrack, trace_slice: TraceSlice, allow_nesting: bool = False) -> str:
        """Write `trace_slice`, and return its position fields for `add_flow`. Add a track's slices in order of
        start.
        """
        category, name, start_ns, duration_ns, arguments = trace_slice
        row = self._allocate_row(track, start_ns, start_ns + duration_ns, allow_nesting)
        timestamp = _format_microseconds(start_ns + self.shift_ns - self.origin_ns)
        position_fields = f'{self._get_thread_fields(track, row)},"ts":{timestamp}'
        self._write_event(
            f'"ph":"X","cat":"{category}","name":{_encode_string(name)},{position_fields},"dur":{_format_microseconds(duration_ns)},"args":{arguments}'
        )
        return position_fields

    def add_flow(self, source: str, target: str) -> None:
        """Write a flow arrow between two positions returned by `add_slice`."""
        self._flow_count += 1
        flow = f'"cat":"launch","name":"launch","id":{self._flow_count}'
        self._write_event(f'"ph":"s",{flow},{source}')
        self._write_event(f'"ph":"f","bp":"e",{flow},{target}')

    def close(self) -> None:
        self._out.write("\n]}\n")

    def _allocate_row(self, track: TraceTrack, start_ns: int, end_ns: int, allow_nesting: bool) -> int:
        """Return the index of the first row of `track` that can hold the slice, adding one up to `MAX_ROWS_PER_TRACK`.

        Readers drop a slice that partly overlaps another in the same row.
        """
        rows = self._open_slices.setdefault(track, [])
        for row_index, end_times_ns in enumerate(rows):
            while end_times_ns and end_times_ns[-1] <= start_ns:
                end_times_ns.pop()
            if not end_times_ns or (allow_nesting and end_ns <= end_times_ns[-1]):
                end_times_ns.append(end_ns)
                return row_index
        if len(rows) < MAX_ROWS_PER_TRACK:
            rows.append([end_ns])
        return len(rows) - 1

    def _get_thread_fields(self, track: TraceTrack, row: int) -> str:
        """Return the `pid` and `tid` fields of a row of `track`, and write its metadata events on first use."""
        if (track, row) not in self._thread_fields:
            if track.process not in self._process_ids:
                pid = self._process_ids[track.process] = len(self._process_ids) + 1
                self._write_metadata("process", f'"pid":{pid},"tid":0', track.process, pid)
            thread_fields = f'"pid":{self._process_ids[track.process]},"tid":{len(self._thread_fields) + 1}'
            name = f"{track.name} ({row + 1})" if row else track.name
            self._write_metadata("thread", thread_fields, name, track.sort_index * MAX_ROWS_PER_TRACK + row)
            self._thread_fields[track, row] = thread_fields
        return self._thread_fields[track, row]

    def _write_metadata(self, kind: str, thread_fields: str, name: str, sort_index: int) -> None:
        self._write_event(f'"ph":"M","name":"{kind}_name",{thread_fields},"args":{{"name":{_encode_string(name)}}}')
        self._write_event(f'"ph":"M","name":"{kind}_sort_index",{thread_fields},"args":{{"sort_index":{sort_index}}}')

    def _write_event(self, members: str) -> None:
        self._out.write(f"{self._separator}{{{members}}}")
        self._separator = ",\n"


@lru_cache(4096)
def _encode_string(text: str) -> str:
    return json.dumps(sanitize_label(text, 1024))


def _format_microseconds(nanoseconds: int) -> str:
    return f"{nanoseconds // 1000}.{nanoseconds % 1000:03d}"
