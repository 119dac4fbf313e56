"""Reads a database in parts, in order of start time.

Its bytes are fed like those of any file, but only for pacing: the last byte is requested with the last part, so the
backlog and the run counts also describe its rows.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from proftail.parsers.base import (
    CHUNK_BYTES,
    Diagnostic,
    Discontinuity,
    FileMatch,
    Parser,
    ParserOptions,
    ParserOutput,
    ReadStatus,
    SourceKind,
)
from proftail.parsers.batch import END_OF_TIME, ExecutionKind
from proftail.parsers.exports import columns
from proftail.parsers.exports.counters import IMPOSSIBLE_COUNTERS, CounterReader, select_counter_columns
from proftail.parsers.exports.steps import build_step_batch
from proftail.parsers.exports.table import MAX_START_NS
from proftail.parsers.host_calls import HostCalls
from proftail.parsers.sessions import get_session_names
from proftail.parsers.state import State
from proftail.parsers.text.streams import group_by_device
from proftail.parsers.transfers import LINK_TASK_LIMIT, MAX_LINK_TASKS

if TYPE_CHECKING:
    from proftail.parsers.database.contents import DatabaseIndex
    from proftail.parsers.database.executions import DatabaseExecutions

PART_ROWS = 8192
_CALLS_PER_ROW = 4
_STREAM = "database"
_BAD_DATABASE = "bad_database"
_MISSING_TASK_INFO = "missing_task_info"
_VENDOR_NAME = re.compile(r"(msprof_\d|ascend_[a-z]+_profiler).*\.db")
_TABLE_PATTERN = re.compile(rb"CREATE TABLE (COMPUTE_TASK_INFO|CANN_API|NPU_INFO|SESSION_TIME_INFO)\b")


class _Cursor(NamedTuple):
    """The read position in a profile. A modified or re-exported file resumes here."""

    session_start_ns: int = 0  # The session start, which distinguishes a different profile at the same path.
    total_count: int = 0
    execution_count: int = 0
    start_ns: int = 0  # Start time of the last emitted execution.
    call_count: int = 0
    call_row: int = -(2**62)
    step_ns: int = 0


class _Part(NamedTuple):
    contents: DatabaseIndex
    executions: DatabaseExecutions | None
    calls: HostCalls | None
    cursor: _Cursor  # The cursor after this part.
    missed_count: int  # Executions that were inserted before the cursor.


class DatabaseParser(Parser):
    SOURCE = "database"
    SOURCE_KIND = SourceKind.EXPORT
    STATE_VERSION = 2
    REWRITES = WHOLE_FILE = True  # torch_npu and MindStudio Insight add tables to a finished file.
    SAVED: ClassVar[Mapping[str, str]] = {
        "place": "cursor",
        "counters": "counters",
        "clocks": "clocks",
        "owed": "has_pending_rows",
        "cause": "error_message",
    }

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        super().__init__(run, options)
        self.cursor: Sequence[int] = _Cursor()
        self.counters = CounterReader()
        self.clocks: dict[int, tuple[float, float]] = {}  # Each device's kernel time, and cycles.
        self.has_pending_rows = False  # Bytes were fed whose rows are neither emitted nor dropped yet.
        self.error_message = ""  # Why the database could not be read.
        self._stamp: tuple[int, ...] = ()  # `_get_file_stamp` of the file that was last opened.
        self._contents: DatabaseIndex | None = None
        self._fetched: _Part | str | Exception | None = None
        self._is_fed = False
        self._hostname: str | None = None
        self._columns: Sequence[str] | None = None

    @classmethod
    def upgrade_state(cls, state: State, version: int) -> State:
        return state | {"counters": state["counters"] | {"vector_cycles_per_us": 0.0}}

    @classmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        # msMonitor's has some of the same tables, and is written for as long as its job runs.
        is_other = path.suffix.lower() != ".db" or path.name.startswith("msmonitor_")
        if _VENDOR_NAME.fullmatch(path.name) or (not is_other and _TABLE_PATTERN.search(read_head())):
            return FileMatch(path, _STREAM, sessions=get_session_names(path))
        return None

    def get_read_requests(self, read_status: ReadStatus) -> Mapping[str, int]:
        """Request nothing until the file is quiet. Then spread its unread bytes over the remaining parts, so that each
        read prefetches one part.
        """
        if not (read_status.quiet and (unread := read_status.unread_bytes.get(_STREAM))):
            return {}
        if not self._stamp:
            return {_STREAM: 1}
        if not (parts := self._count_remaining_parts()):
            return {_STREAM: CHUNK_BYTES}
        return {_STREAM: min(max(unread // (parts + 1), 1), CHUNK_BYTES)}

    def prefetch_file(self, path: str, descriptor: int) -> None:
        """Query the next part of the database for `drain_output`, storing any exception instead. Discard the part and
        the index if the file changed meanwhile.
        """
        stamp = _get_file_stamp(path, descriptor)
        self._fetched = None
        if not self._stamp or (stamp == self._stamp and self._count_remaining_parts()):
            try:
                self._fetched = self._fetch_part(path, descriptor)
            except Exception as error:  # `drain_output` re-raises it, so a bug stops only this run.
                self._fetched = error
        if (self._stamp or stamp) == _get_file_stamp(path, descriptor):
            self._stamp = stamp
        else:  # The file changed, so its bytes will be fed again.
            self._stamp, self._contents, self._fetched = (), None, "the database changed while it was being read"

    def feed_bytes(self, stream: str, data: bytes) -> None:
        self._is_fed = True

    def reset_stream(self, stream: str, cause: Discontinuity) -> None:
        pass

    def drain_output(self, read_status: ReadStatus) -> ParserOutput:
        """Return the prefetched part, or re-raise its exception. Once the file is overdue or complete, report the rows
        that could not be read as dropped.
        """
        output, fetched = ParserOutput(), self._fetched
        if isinstance(fetched, Exception):
            raise fetched
        if self._is_fed and isinstance(fetched, str):
            self.error_message, self.has_pending_rows = fetched, True
        elif self._is_fed and isinstance(fetched, _Part):
            self._emit_part(fetched, output, read_status.complete)
        is_read = not read_status.unread_bytes.get(_STREAM)
        if is_read or not read_status.quiet or (fetched and not self._is_fed):
            self._stamp, self._contents = (), None
        self._fetched, self._is_fed = None, False
        if self.has_pending_rows and is_read and (read_status.overdue or read_status.complete):
            self.has_pending_rows, cursor = False, _Cursor(*self.cursor)
            output.diagnostics.append(
                Diagnostic(_BAD_DATABASE, self.error_message or "the database was not read completely", _STREAM)
            )
            output.dropped_records += Counter({_BAD_DATABASE: cursor.total_count - cursor.execution_count})
        return output

    @property
    def pending_count(self) -> int:
        return self.has_pending_rows

    @property
    def is_unreadable(self) -> bool:
        return bool(self.error_message)

    @property
    def buffered_bytes(self) -> int:
        return self._contents.buffered_bytes if self._contents else 0

    @property
    def hostname(self) -> str | None:
        return self._hostname

    @property
    def columns(self) -> Sequence[str] | None:
        return self._columns

    def get_empty_reason(self) -> str:
        return self.error_message or "it lists no kernels"

    def _count_remaining_parts(self) -> int:
        if (contents := self._contents) is None:
            return 0
        cursor = _Cursor(*self.cursor)
        calls = (contents.call_count - cursor.call_count) * bool(cursor.total_count)
        return math.ceil(max(cursor.total_count - cursor.execution_count, calls / _CALLS_PER_ROW) / PART_ROWS)

    def _fetch_part(self, path: str, descriptor: int) -> _Part | str:
        """Return the next part, or an error message."""
        try:
            from proftail.parsers.database import contents, executions, tables
        except ImportError as error:
            return f"this Python cannot read databases ({error})"
        try:
            with closing(tables.ReadOnlyDatabase(path, descriptor)) as database:
                database.load_schema()
                database_index = self._contents = self._contents or contents.DatabaseIndex(
                    database, self.options.reads_transfers
                )
                cursor, missed_count = _resume_cursor(_Cursor(*self.cursor), database_index)
                selection = slice(cursor.execution_count, min(cursor.execution_count + PART_ROWS, cursor.total_count))
                rows = host_calls = None
                if selection.start < selection.stop:
                    rows = executions.DatabaseExecutions(database, database_index, selection)
                    last = int(database_index.start_ns[selection.stop - 1])
                    cursor = cursor._replace(execution_count=selection.stop, start_ns=last)
                if cursor.total_count and cursor.call_count < database_index.call_count:
                    call_limit = _CALLS_PER_ROW * PART_ROWS
                    host_calls, last = executions.read_host_calls(database, cursor.call_row, call_limit)
                    cursor = cursor._replace(
                        call_count=min(cursor.call_count + call_limit, database_index.call_count), call_row=last
                    )
                return _Part(database_index, rows, host_calls, cursor, missed_count)
        except tables.DATABASE_ERRORS as error:
            self._contents = None
            is_own_error = isinstance(error, tables.UnreadableDatabaseError)
            return str(error) if is_own_error else f"the database is truncated or corrupt ({error})"

    def _emit_part(self, part: _Part, output: ParserOutput, is_complete: bool) -> None:
        """Append the executions and host calls of `part` to `output`, and the steps after the last part. Advance the
        cursor.
        """
        contents, cursor = part.contents, part.cursor
        if cursor.session_start_ns != _Cursor(*self.cursor).session_start_ns:
            self.clocks = {}
        self._hostname = contents.hostname
        step = [columns.STEP] * bool(contents.steps.size)
        self._columns = [*columns.FIXED, *contents.counters.names, *step]
        output.dropped_records += Counter({_BAD_DATABASE: part.missed_count})
        if part.executions:
            self._emit_executions(part.executions, contents, cursor.start_ns, output)
        if contents.transfers is None:
            message = f"no links are reported, because its collectives exceed the limit of {MAX_LINK_TASKS:,} tasks"
            output.diagnostics.append(Diagnostic(LINK_TASK_LIMIT, message, _STREAM))
        if part.calls:
            output.host_calls.append(part.calls)
        if cursor.execution_count == cursor.total_count:
            steps = contents.steps[:, contents.steps[1] > cursor.step_ns]
            cursor = cursor._replace(step_ns=int(steps[1].max(initial=cursor.step_ns)))
            horizon_ns = END_OF_TIME if is_complete else cursor.start_ns
            for device in map(contents.get_device, self.clocks):
                output.batches.append(build_step_batch(device, steps.T, horizon_ns))
        self.cursor, self.error_message = cursor, ""
        self.has_pending_rows = bool(self._count_remaining_parts())

    def _emit_executions(
        self, executions: DatabaseExecutions, contents: DatabaseIndex, horizon_ns: int, output: ParserOutput
    ) -> None:
        """Append one batch per device to `output`, with counters and the mean core frequency, and report invalid
        rows.
        """
        rows, counter_names = executions.rows, select_counter_columns(executions.counters)
        output.record_count += (invalid_count := len(rows))
        for device, selection in group_by_device(rows.device, executions.is_valid, self.clocks):
            invalid_count -= len(selection)
            counter_values = {name: executions.counters[name][selection] for name in counter_names}
            counters, impossible = self.counters.compute_quotients(
                counter_values, executions.duration_ns[selection] / 1000
            )
            output.dropped_records += Counter({IMPOSSIBLE_COUNTERS: int(impossible.sum())})
            batch = executions.build_batch(device, selection, counters, min(max(horizon_ns, 0), MAX_START_NS))
            megahertz = contents.find_frequency_mhz(device, batch.start_ns)
            is_kernel = np.array([op.kind is ExecutionKind.KERNEL for op in batch.ops])[batch.op]
            weights = (batch.duration_ns * (is_kernel & (megahertz > 0))).astype(np.float64)
            time, cycles = self.clocks.get(device, (0.0, 0.0))
            time, cycles = time + float(weights.sum()), cycles + float(weights @ megahertz)
            self.clocks[device] = time, cycles
            output.batches.append(replace(batch, core_hertz=1e6 * cycles / time if time else 0.0))
        if executions.missing_info_count:
            output.dropped_records[_MISSING_TASK_INFO] += executions.missing_info_count
            message = "COMPUTE_TASK_INFO lacks the rows of some kernels in TASK, so they count as unattributed"
            output.diagnostics.append(Diagnostic(_MISSING_TASK_INFO, message, _STREAM))
        if invalid_count:
            output.dropped_records["bad_row"] += invalid_count
            message = "the database has rows whose start, end or device is missing or out of range"
            output.diagnostics.append(Diagnostic("bad_row", message, _STREAM))


def _resume_cursor(cursor: _Cursor, contents: DatabaseIndex) -> tuple[_Cursor, int]:
    """Return `cursor` adjusted to `contents`, and the number of executions that were inserted before it."""
    total = len(contents.start_ns)
    session_start_ns = contents.session_start_ns or int(contents.start_ns[:1].sum())
    if session_start_ns != cursor.session_start_ns:
        return _Cursor(session_start_ns, total), 0
    if total == cursor.total_count:
        return cursor, 0
    emitted_count = int(np.searchsorted(contents.start_ns, cursor.start_ns, "right"))
    return cursor._replace(total_count=total, execution_count=emitted_count), max(
        emitted_count - cursor.execution_count, 0
    )


def _get_file_stamp(path: str, descriptor: int) -> tuple[int, ...]:
    """Return a value that changes when the database or its write-ahead log does."""
    statuses = [os.fstat(descriptor)]
    with suppress(OSError):
        statuses.append(os.lstat(f"{os.path.realpath(path)}-wal"))
    return tuple(value for status in statuses for value in (status.st_ino, status.st_size, status.st_mtime_ns))
