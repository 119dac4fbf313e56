"""Reads a sequence of files as one byte stream, and verifies that new bytes continue those already read."""

import os
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple
from zlib import crc32

from proftail.daemon.tailing.files import SAMPLE_BYTES, FileChunk, FileDiagnostic, FileMetadata, FileReadRequest
from proftail.parsers.base import Discontinuity, Parser, ParserOutput

MAX_PARTS_PER_STEP = 64
MAX_GAPS = 64
# Prefixes of increasing length are checksummed, so that a truncated file can still be compared.
_PREFIX_LENGTHS = (32, 128, 512, 1024, 2048, SAMPLE_BYTES)


@dataclass
class StreamReadResult:
    """The result of one round of reading and decoding."""

    output: ParserOutput = field(default_factory=ParserOutput)
    diagnostics: list[FileDiagnostic] = field(default_factory=list)
    read_bytes: int = 0
    lost_slices: int = 0
    has_progress: bool = False  # A read position or its state has changed.

    @property
    def has_rows(self) -> bool:
        output = self.output
        return any((output.results, output.late_counters, *(len(batch.op) for batch in output.batches)))


class StreamSegment(NamedTuple):
    """The next bytes of a stream. `discontinuity` is set if they do not continue the previous bytes."""

    stream: str
    data: bytes
    discontinuity: Discontinuity | None = None


class FileCursor(NamedTuple):
    """The read position in one file, with checksums to verify the bytes before it. It is stored as a tuple."""

    offset: int = 0
    prefix_checksums: tuple[int, ...] = ()
    tail_checksum: int | None = None
    changed_ns: int = 0
    modified_ns: int = 0
    truncated_size: int | None = None  # The minimum size observed while the file is shorter than `offset`.

    def has_same_prefix(self, head: bytes) -> bool:
        """Return whether `head` matches every stored prefix checksum that it is long enough for."""
        lengths = (min(length, self.offset) for length in _PREFIX_LENGTHS)
        return all(
            length > len(head) or crc32(head[:length]) == checksum
            for length, checksum in zip(lengths, self.prefix_checksums, strict=False)
        )


class SkippedRange(NamedTuple):
    """A skipped range, from `offset` in `part` to the start of `end_part`."""

    part: int
    offset: int
    end_part: int


def format_slice_path(path: str) -> str:
    """Return `path` relative to its run, as in `host/data/NAME` or `host/NAME`."""
    parts = path.split("/")
    return "/".join(parts[-3:] if parts[-2:-1] == ["data"] else parts[-2:])


def _compute_prefix_checksums(head: bytes) -> tuple[int, ...]:
    return tuple(crc32(head[:length]) for length in _PREFIX_LENGTHS)


class FileStream:
    """Reads the parts of a stream in order, without I/O: `plan_reads` returns requests for `accept_chunk`."""

    def __init__(self, name: str, parser_class: type[Parser]) -> None:
        self.name = name
        self._parser_class = parser_class
        self.files: dict[int, FileMetadata] = {}
        self.pending_parts: dict[int, FileMetadata] = {}  # Parts with unread bytes or a change to verify.
        self._missed_part_count = 0  # Unnumbered parts that were deleted unread.
        self._last_deleted_part = -1  # The highest part whose deletion was observed.
        self._missing_bytes = 0  # The size in the current part's `.done` file minus the bytes read.
        self._cursors: dict[int, FileCursor] = {}
        self._current_part = -1  # The most recently read part.
        self._is_closed = True  # Whether the current part is known to be fully read.
        self._discontinuity: Discontinuity | None = None  # Passed to the parser with the next bytes.
        self._is_superseded = False  # Only stored state of versions 1 and 2 sets it: the file is not read again.
        self.late_bytes: dict[int, int] = {}  # By part, the bytes on disk that lie in a gap.
        self._gaps: list[SkippedRange] = []
        self._reported_late_bytes: dict[int, int] = {}
        self._expected_sizes: dict[int, int] = {}  # The observed size of each part that is not fully read.

    @property
    def unread_bytes(self) -> int:
        """The number of unread bytes. It is optimised for a backlog of thousands of parts, of which few have a
        cursor.
        """
        started_parts = self._cursors.keys() & self.pending_parts.keys()
        read_bytes = sum(self.pending_parts[part].size - self._get_unread_bytes(part) for part in started_parts)
        return sum(map(_GET_SIZE, self.pending_parts.values())) - read_bytes

    @property
    def vanished_bytes(self) -> int:
        """The number of bytes that a scan observed and that were deleted before they were read."""
        return sum(
            max(size - max(self._get_cursor(part).offset, self._get_part_size(part)), 0)
            for part, size in self._expected_sizes.items()
        )

    @property
    def has_started(self) -> bool:
        return self._current_part >= 0

    @property
    def path(self) -> str | None:
        return self.files[self._current_part].path if self._current_part in self.files else None

    @property
    def is_truncated(self) -> bool:
        """Whether the current part exists and is shorter than the size in its `.done` file."""
        return self._missing_bytes > 0 and self._current_part in self.files

    @property
    def is_blocked(self) -> bool:
        """Whether later parts are blocked by a part that is missing or not closed."""
        later_parts = self._get_later_parts()
        if not later_parts or self._get_unread_bytes(self._current_part):
            return False
        return not self._is_closed or (self._parser_class.NUMBERED_PARTS and min(later_parts) != self._current_part + 1)

    @property
    def has_gap(self) -> bool:
        """Whether a part is missing or truncated, although no deletion was observed."""
        if not self._parser_class.NUMBERED_PARTS or self._last_deleted_part >= max(self._current_part, 0):
            return False
        later_parts = self._get_later_parts()
        is_truncated = self.is_truncated and not self._get_unread_bytes(self._current_part)
        return is_truncated or max(later_parts, default=self._current_part) - self._current_part > len(later_parts)

    @property
    def is_contiguous(self) -> bool:
        """Whether the later parts are consecutive, as after the profiler's aging and unlike in an unfinished copy."""
        later_parts = self._get_later_parts()
        return not later_parts or max(later_parts) - min(later_parts) < len(later_parts)

    @property
    def has_aged_out(self) -> bool:
        """Whether the oldest parts were observed to be deleted, up to or beyond the current part."""
        return max(self._current_part, 0) <= self._last_deleted_part < min(self.files, default=0)

    def has_reached_part(self, part: int) -> bool:
        """Return whether reading has reached or passed `part`."""
        return part <= self._current_part

    def describe_current_gap(self) -> str:
        """Return which slices are truncated or missing at the read position, or an empty string."""
        if self._parser_class.NUMBERED_PARTS and self.is_blocked:
            return self._describe_gap(min(self._get_later_parts()), self.is_truncated)
        return f"{format_slice_path(self.files[self._current_part].path)} is truncated" if self.is_truncated else ""

    def is_out_of_order(self, part: int) -> bool:
        """Return whether `part` is new and a higher part is already pending."""
        return part not in self.files and part < max(self.pending_parts, default=0)

    def set_files(self, files: Mapping[int, FileMetadata]) -> None:
        """Replace the files of the stream, and keep its read positions."""
        self.files, self.pending_parts, self.late_bytes, self._missed_part_count = {}, {}, {}, 0
        self._last_deleted_part = -1
        for part, file in files.items():
            self.update_file(part, file)

    def update_file(self, part: int, file: FileMetadata | None) -> None:
        """Record that `part` was created or changed, or deleted if `file` is None."""
        cursor = self._get_cursor(part)
        if file is None:
            self.files.pop(part, None)
            self.late_bytes.pop(part, None)
            self._last_deleted_part = max(self._last_deleted_part, part)
            deleted_file = self.pending_parts.pop(part, None)
            if deleted_file and deleted_file.size > cursor.offset and part != self._current_part:
                self._missed_part_count += 1
            return
        self.files[part] = file
        is_passed = self._is_superseded or (self._parser_class.NUMBERED_PARTS and part < self._current_part)
        if not is_passed and (file.size != cursor.offset or file.changed_ns != cursor.changed_ns):
            self.pending_parts[part] = file
            if file.size > cursor.offset:
                previous_size = 0 if self._parser_class.REWRITES else self._expected_sizes.get(part, 0)
                self._expected_sizes[part] = max(file.size, previous_size)
        for gap in self._gaps:
            unread_bytes = file.size - (gap.offset if part == gap.part else 0)
            if gap.part <= part < gap.end_part and unread_bytes > 0:
                self.late_bytes[part] = unread_bytes

    def clear_expected_sizes(self) -> None:
        self._expected_sizes = {}

    def report_late_bytes(self, result: StreamReadResult) -> None:
        """Add to `result` the bytes that arrived after they were skipped. Each byte is reported once."""
        for part, size in self.late_bytes.items():
            if (new_bytes := size - self._reported_late_bytes.get(part, 0)) > 0:
                self._reported_late_bytes[part], result.has_progress = size, True
                result.output.skipped_bytes["came_late"] += new_bytes
                message = "slices arrived after the wait for them timed out, and are not read"
                directory = os.path.dirname(self.files[part].path)
                result.diagnostics.append(FileDiagnostic(directory, "came_late", message))

    def plan_verification(self) -> list[FileReadRequest]:
        """Return zero-length requests that verify the previously read files that have changed."""
        return [
            self._create_request(part, 0)
            for part, file in self.pending_parts.items()
            if (cursor := self._get_cursor(part)).offset
            and (file.changed_ns != cursor.changed_ns or cursor.truncated_size is not None)
        ][:MAX_PARTS_PER_STEP]

    def plan_reads(self, max_bytes: int, skip_gap: bool) -> list[FileReadRequest]:
        """Return requests for at most `max_bytes`. `skip_gap` continues past a missing or unclosed part."""
        later_parts = sorted(self._get_later_parts())[:MAX_PARTS_PER_STEP]
        requests = []
        is_open = self._current_part in self.pending_parts or (bool(later_parts) and not self._is_closed)
        if is_open and self._current_part in self.files:
            requests.append(self._create_request(self._current_part, max_bytes))
            max_bytes -= requests[0].size
        previous_part = self._current_part
        is_waiting = not self._is_closed and not any(request.size for request in requests)
        for part in later_parts:
            if max_bytes <= 0 and self._get_unread_bytes(part):
                break
            # The bytes after a gap start a new plan, so that its batches can mark the position of the gap.
            is_gap = is_waiting or (self._parser_class.NUMBERED_PARTS and part != previous_part + 1)
            if is_gap and (not skip_gap or any(request.size for request in requests)):
                break
            requests.append(self._create_request(part, max_bytes))
            max_bytes -= requests[-1].size
            previous_part = part
        return requests

    def accept_chunk(
        self, request: FileReadRequest, chunk: FileChunk, skip_gap: bool, result: StreamReadResult
    ) -> StreamSegment | None:
        """Advance past `chunk` and return its segment, or None if this stream's remaining requests are invalid."""
        segment = StreamSegment(self.name, b"")
        if request.part != self._current_part:
            if not (self._is_closed or skip_gap) or self._get_unread_bytes(self._current_part):
                return None
            self._switch_part(request, result)
        if not self.verify_chunk(request, chunk, skip_gap, result):
            return segment if skip_gap and self._get_cursor(request.part).truncated_size is not None else None
        if chunk.data:
            segment, self._discontinuity = StreamSegment(self.name, chunk.data, self._discontinuity), None
        self._advance_cursor(request, chunk, result)
        return segment

    def verify_chunk(
        self, request: FileReadRequest, chunk: FileChunk, skip_gap: bool, result: StreamReadResult
    ) -> bool:
        """Return whether the file still contains the bytes that were read. If not, choose the position to resume at."""
        cursor = self._get_cursor(request.part)
        is_same_head = cursor.has_same_prefix(chunk.head)
        is_truncated = chunk.file_size < cursor.offset
        is_unchanged = is_same_head and not is_truncated and cursor.tail_checksum in (None, crc32(chunk.tail))
        may_be_append = chunk.file_size != cursor.offset and not self._parser_class.WHOLE_FILE
        if self._parser_class.REWRITES and cursor.offset and not may_be_append:
            is_unchanged = is_unchanged and chunk.modified_ns == cursor.modified_ns
        if is_unchanged:
            self._cursors[request.part] = cursor._replace(changed_ns=request.file.changed_ns, truncated_size=None)
            if request.file.size <= cursor.offset:
                self.pending_parts.pop(request.part, None)
        elif self._parser_class.REWRITES:
            self._reset_cursor(request, FileCursor(), Discontinuity.REWRITE, result)
        elif is_truncated and is_same_head:
            self._handle_truncation(request, chunk, skip_gap, result)
        else:
            self._handle_replacement(request, chunk, is_same_head, result)
        return is_unchanged

    def create_replay_stream(self) -> FileStream:
        """Return a stream over the bytes that this one has already yielded, for rebuilding a parser."""
        replay_stream = FileStream(self.name, self._parser_class)
        files = {}
        for part, file in self.files.items():
            is_fully_read = self._parser_class.NUMBERED_PARTS and part < self._current_part
            if size := file.size if is_fully_read else min(file.size, self._get_cursor(part).offset):
                files[part] = file._replace(size=size)
        replay_stream.set_files({} if self._is_superseded else files)
        return replay_stream

    def save_state(self) -> list[Any]:
        discontinuity = self._discontinuity and self._discontinuity.value
        gaps = [list(self._gaps), dict(self._reported_late_bytes), dict(self._expected_sizes)]
        cursors = dict(self._cursors)
        if self.is_truncated:  # It appears changed after a restore, so its `.done` file is read again.
            cursors[self._current_part] = self._get_cursor(self._current_part)._replace(changed_ns=0)
        return [cursors, self._current_part, self._is_closed, discontinuity, self._is_superseded, *gaps]

    def restore_state(self, state: list[Any]) -> None:
        """Restore the cursors, gaps and discontinuity from the list that `save_state` returned."""
        (
            cursors,
            self._current_part,
            self._is_closed,
            discontinuity,
            self._is_superseded,
            gaps,
            reported_late_bytes,
            expected_sizes,
        ) = state
        self._expected_sizes = dict(expected_sizes)
        self._gaps, self._reported_late_bytes = [SkippedRange(*gap) for gap in gaps], dict(reported_late_bytes)
        self._cursors = {part: FileCursor(*fields) for part, fields in cursors.items()}
        self._discontinuity = Discontinuity(discontinuity) if discontinuity else None

    def _get_cursor(self, part: int) -> FileCursor:
        return self._cursors.get(part, _INITIAL_CURSOR)

    def _get_later_parts(self) -> set[int]:
        return self.pending_parts.keys() - {self._current_part}

    def _get_part_size(self, part: int) -> int:
        return self.files[part].size if part in self.files else 0

    def _get_unread_bytes(self, part: int) -> int:
        return (
            max(self.pending_parts[part].size - self._get_cursor(part).offset, 0) if part in self.pending_parts else 0
        )

    def _create_request(self, part: int, max_bytes: int) -> FileReadRequest:
        file, offset = self.files[part], self._get_cursor(part).offset
        size = max(min(file.size - offset, max_bytes), 0)
        return FileReadRequest(self.name, part, file, offset, size, self._parser_class.NUMBERED_PARTS)

    def _describe_gap(self, next_part: int, is_truncated: bool) -> str:
        """Return the names of the numbered slices that are truncated or missing before `next_part`."""
        stem = format_slice_path(self.files[next_part].path).rstrip(string.digits)
        first, last = self._current_part + 1, next_part - 1
        clauses = [f"{stem}{self._current_part} is truncated"] if is_truncated else []
        if first <= last:
            clauses.append(f"{stem}{first} is missing" if first == last else f"{stem}{first} to {last} are missing")
        return ", and ".join(clauses)

    def _switch_part(self, request: FileReadRequest, result: StreamReadResult) -> None:
        """Move to the part of `request`, and report the missing or truncated parts before it."""
        is_numbered = self._parser_class.NUMBERED_PARTS
        lost_count = max(request.part - self._current_part - 1, 0) if is_numbered else self._missed_part_count
        has_shrunk = self._get_cursor(self._current_part).truncated_size is not None
        is_truncated = not self._is_closed and (
            self._current_part not in self.files or self._missing_bytes > 0 or has_shrunk or not is_numbered
        )
        if lost_count or is_truncated:
            self._discontinuity = Discontinuity.GAP
            result.lost_slices += lost_count + is_truncated
            message = (
                self._describe_gap(request.part, is_truncated)
                if is_numbered
                else f"{lost_count + is_truncated} earlier files are missing or truncated"
            )
            result.diagnostics.append(FileDiagnostic(request.file.path, "lost_slices", message))
        if is_numbered and (lost_count or not self._is_closed):
            gap = SkippedRange(self._current_part, self._get_cursor(self._current_part).offset, request.part)
            self._gaps = [*self._gaps, gap][-MAX_GAPS:]
        self.pending_parts.pop(self._current_part, None)
        self._cursors = {
            part: cursor
            for part, cursor in self._cursors.items()
            if part in self.files and (not is_numbered or part >= request.part)
        }
        self._expected_sizes = {part: size for part, size in self._expected_sizes.items() if part >= request.part}
        self._current_part, self._is_closed, self._missed_part_count, self._missing_bytes = request.part, False, 0, 0
        result.has_progress = True

    def _advance_cursor(self, request: FileReadRequest, chunk: FileChunk, result: StreamReadResult) -> None:
        """Move the cursor past `chunk`, and determine whether the part is closed."""
        data, offset = chunk.data, request.offset + len(chunk.data)
        tail = (chunk.tail + data[-SAMPLE_BYTES:])[-SAMPLE_BYTES:]
        head = self._get_cursor(request.part).prefix_checksums
        if request.offset < SAMPLE_BYTES:
            head = _compute_prefix_checksums(chunk.head + data[:SAMPLE_BYTES])
        self._cursors[request.part] = FileCursor(offset, head, crc32(tail), request.file.changed_ns, chunk.modified_ns)
        if offset >= self._expected_sizes.get(request.part, 0):
            self._expected_sizes.pop(request.part, None)
        if offset >= request.file.size or len(data) < request.size:
            self.pending_parts.pop(request.part, None)
        if self._parser_class.NUMBERED_PARTS:
            has_ended = chunk.final_size is not None and offset >= chunk.final_size
            self._missing_bytes = (chunk.final_size or offset) - offset
        else:
            has_ended = tail.endswith(b"\n") or not tail
        is_closed = has_ended and offset >= chunk.file_size
        result.has_progress |= bool(data) or is_closed != self._is_closed
        self._is_closed = is_closed

    def _handle_truncation(
        self, request: FileReadRequest, chunk: FileChunk, skip_gap: bool, result: StreamReadResult
    ) -> None:
        """Keep the position in a truncated file, because overwriting it with the same bytes also truncates it first."""
        cursor = self._get_cursor(request.part)
        min_size = min(chunk.file_size, cursor.offset if cursor.truncated_size is None else cursor.truncated_size)
        self._cursors[request.part] = cursor._replace(truncated_size=min_size)
        self._is_closed = self._is_closed and request.part != self._current_part
        if skip_gap and request.part in self.pending_parts:
            del self.pending_parts[request.part]
            message = f"it shrank to {chunk.file_size} bytes after {cursor.offset} were read"
            result.diagnostics.append(FileDiagnostic(request.file.path, "truncated", message))

    def _handle_replacement(
        self, request: FileReadRequest, chunk: FileChunk, is_same_head: bool, result: StreamReadResult
    ) -> None:
        """Resume in a file with replaced content, at an offset from which nothing is counted twice."""
        cursor = self._get_cursor(request.part)
        retained_bytes = cursor.truncated_size or 0
        if is_same_head:
            offset = retained_bytes if retained_bytes >= SAMPLE_BYTES else cursor.offset
        else:
            offset = retained_bytes if cursor.has_same_prefix(chunk.head[:retained_bytes]) else 0
        resume_cursor = FileCursor(offset, _compute_prefix_checksums(chunk.head[:offset]))
        self._reset_cursor(request, resume_cursor, Discontinuity.GAP if offset else Discontinuity.REWRITE, result)
        message = f"its content was replaced; reading on from byte {offset}"
        result.diagnostics.append(FileDiagnostic(request.file.path, "replaced", message))

    def _reset_cursor(
        self, request: FileReadRequest, cursor: FileCursor, discontinuity: Discontinuity, result: StreamReadResult
    ) -> None:
        """Move the requested part to `cursor`, mark it as pending, and record `discontinuity` for the parser."""
        self._cursors[request.part] = cursor
        self.pending_parts[request.part], self._expected_sizes[request.part] = request.file, request.file.size
        self._discontinuity = discontinuity
        result.has_progress = True


_INITIAL_CURSOR = FileCursor()
_GET_SIZE: Callable[[FileMetadata], int] = attrgetter("size")
