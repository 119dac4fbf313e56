"""Decides when the wait for a missing record, slice or file times out.

Missing data looks the same as late data. A timeout is measured from the last change of a run, and its length
depends on the evidence:

| Evidence | Timeout |
| --- | --- |
| The profiler was observed to delete an old slice while the job is writing | Zero |
| Nothing is known to be missing | The settle time |
| A slice is missing or truncated | `LONG_TIMEOUT_FACTOR` settle times |
| The same, and files have arrived out of order | Ten times that |
| A `.done` file has a temporary name; it may be the copy's last file | The idle time |
| The records refer to a missing file | The idle time |
| The same in a copy or a run that has ended, or a slice has a temporary name | Until it arrives |
| A copy lacks a stream's last closed slice, and an end marker or another slice | Until they arrive |
| A copy lacks a slice, and the `.done` file of another | Until they arrive |
| A file or directory cannot be read | Until it can |

An ended run or a copy that lacks a file is marked incomplete after `LONG_TIMEOUT_FACTOR` settle times, even while
the wait continues.

A copy is a run whose oldest file is much newer than its recorded start. A copy that lacks only what
a killed job may lack has the same timeout as that job.
"""

import math
import time
from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum
from threading import Lock

from proftail.daemon.tailing.discovery.done_files import MissingFileEvidence
from proftail.daemon.tailing.files import FileMetadata
from proftail.daemon.tailing.streams import FileStream
from proftail.parsers.base import Parser, ReadStatus

LONG_TIMEOUT_FACTOR = 12
IDLE_SECONDS = 600.0  # A run without an end marker releases its parser after this time without a change.
ABANDONED_SECONDS = 86400.0  # After this time, the directory of such a run is marked complete.
UNMOUNTED_SECONDS = 7 * 86400.0  # How long a run is retained while its file system is unmounted.
MAX_STARTUP_SECONDS = 600.0  # A writer creates its first files within this time, even by a file server's clock.


class _TimeoutStage(IntEnum):
    """What a quiet run may stop waiting for.

    The parser must first receive all available data, so each stage begins only after a read without progress.
    """

    READING = 0
    PARTS = 1
    RECORDS = 2


class MonotonicClock:
    """A clock that starts at Unix time and is unaffected by later changes of the system clock."""

    def __init__(self) -> None:
        self._now, self._monotonic_time, self._lock = time.time(), time.monotonic(), Lock()

    def get_time(self) -> float:
        with self._lock:
            previous_time, self._monotonic_time = self._monotonic_time, time.monotonic()
            self._now += max(self._monotonic_time - previous_time, 0.0)
            return self._now


class TimeoutPolicy:
    """The timeouts of one run. With `is_one_shot`, the files on disk are final and no timeout applies."""

    def __init__(self, settle_seconds: float, is_one_shot: bool) -> None:
        self.is_one_shot = is_one_shot
        self.changed_at = 0.0
        self.has_temporary_file = False  # A file of the run has a temporary name.
        self.missing_files = MissingFileEvidence.NONE
        self.is_partial_copy = False  # It is a copy, in a state that no writer can leave.
        self.is_awaiting_files = False  # It is marked incomplete once idle, and skips no data.
        self._settle_seconds = settle_seconds
        self._long_timeout = LONG_TIMEOUT_FACTOR * settle_seconds
        self._idle_timeout = max(IDLE_SECONDS, 10 * self._long_timeout)
        self._timeout = settle_seconds
        self._has_ended = False
        self._oldest_ctime = math.inf  # The oldest ctime of its files.
        self._stage = _TimeoutStage.READING
        self._stream_changed_at: dict[str, float] = {}
        self._blocked_since: dict[str, float] = {}
        self._active_at = self._resumed_at = self._out_of_order_at = -math.inf

    def record_file(self, file: FileMetadata) -> None:
        self._oldest_ctime = min(self._oldest_ctime, file.changed_ns / 1e9)

    def record_growth(self, stream: str, now: float, out_of_order: bool = False) -> None:
        """Record a change of `stream`. A writer creates parts in order and end markers last; a copy may not."""
        if now - self._active_at >= self._settle_seconds:
            self._resumed_at = now
        self._active_at = self._stream_changed_at[stream] = now
        self._stage = _TimeoutStage.READING
        if out_of_order or self._has_ended:
            self._out_of_order_at = now

    def update_timeout(
        self, streams: Collection[FileStream], parser: Parser | None, is_inaccessible: bool, now: float
    ) -> None:
        """Choose the timeout from the current evidence. `is_inaccessible` means that part of the run cannot be read."""
        self._has_ended = parser is not None and parser.is_finished
        pending_streams = [stream for stream in streams if stream.pending_parts or stream.is_truncated]
        self._blocked_since = {
            stream.name: self._blocked_since.get(stream.name, now) for stream in pending_streams if stream.is_blocked
        }
        has_gaps = any(stream.has_gap for stream in pending_streams)
        is_missing, self.is_partial_copy = bool(parser and parser.incomplete_reason), False
        is_partial = is_missing or has_gaps or self.missing_files
        # A kernel that is counted without its name cannot be corrected, so only a live run continues.
        if is_partial and any(stream.vanished_bytes for stream in streams):
            is_missing = False
        elif is_partial and parser and self._oldest_ctime > parser.started_at + MAX_STARTUP_SECONDS:
            is_truncated = bool(self.missing_files.absent_slices) or any(
                not stream.pending_parts for stream in pending_streams
            )
            self.is_partial_copy = (
                (is_missing and not parser.may_be_killed)
                or (is_truncated and not self._has_ended)
                or (has_gaps and bool(self.missing_files))
            )
            has_gaps |= is_truncated
        else:
            has_gaps |= self._has_ended and bool(self.missing_files.absent_slices)
        is_awaited = self.has_temporary_file or self.is_partial_copy or (is_missing and self._has_ended)
        self.is_awaiting_files = is_awaited and not is_inaccessible
        if is_inaccessible:
            self._timeout = math.inf
        elif self.is_awaiting_files or is_missing or self.missing_files.has_temporary_done_file:
            self._timeout = self._idle_timeout
        elif has_gaps and now - self._out_of_order_at < self._idle_timeout:
            self._timeout = 10 * self._long_timeout
        else:
            self._timeout = self._long_timeout if has_gaps else self._settle_seconds

    def advance_stage(self, has_progress: bool, has_work: bool, now: float) -> bool:
        """Advance the stage after a read of a quiet run. Return whether the next read may skip more data."""
        previous_stage = self._stage
        if has_progress:
            self._stage = _TimeoutStage.READING
        elif self._blocked_since and previous_stage is _TimeoutStage.READING:
            self._stage = _TimeoutStage.PARTS
        else:
            self._stage = _TimeoutStage.RECORDS
        is_due = has_work or self._has_ended or self._is_unchanged_for(now, self._long_timeout)
        return is_due and self._stage > previous_stage and not self.is_one_shot

    def may_skip_gap(self, stream: FileStream, now: float) -> bool:
        """Return whether `stream` may continue past a missing or unclosed part."""
        if self._is_quiet(now):
            return self.is_one_shot or self._stage >= _TimeoutStage.PARTS
        if self._has_ended or stream.name not in self._blocked_since:
            return False
        # A live run is never quiet. During a wait for a slice that aged out, the next one would be deleted too.
        if stream.has_aged_out and stream.is_contiguous:
            return True
        blocked_since = self._blocked_since[stream.name]
        is_ageing = stream.is_contiguous and self._timeout <= self._long_timeout
        return self._active_at - blocked_since >= (self._settle_seconds if is_ageing else self._timeout)

    def get_read_status(self, unread_bytes: Mapping[str, int], is_fully_read: bool, now: float) -> ReadStatus:
        """Return which timeouts have expired at `now`, for the parser. The run is quiet once unchanged for `_timeout`,
        and overdue in the last stage once unchanged for `_long_timeout`. It is complete in that stage if it has ended
        and `is_fully_read`, which means that no stream has pending parts.
        """
        is_quiet = self._is_quiet(now)
        is_final_stage = is_quiet and self._stage is _TimeoutStage.RECORDS
        is_complete = self.is_one_shot or (is_final_stage and is_fully_read and self._has_ended)
        timeout = math.inf if self._has_ended else max(self._timeout, self._long_timeout)

        def is_stream_idle(stream: str) -> bool:
            last_active_at = max(self._stream_changed_at.get(stream, 0.0), self._resumed_at)
            return not unread_bytes.get(stream) and (is_quiet or self._active_at - last_active_at >= timeout)

        is_overdue = is_complete or (is_final_stage and self._is_unchanged_for(now, self._long_timeout))
        return ReadStatus(dict(unread_bytes), now, is_quiet, is_complete, is_overdue, is_stream_idle)

    def is_settled(self, now: float) -> bool:
        """Return whether the run has been unchanged for its current timeout, capped at `_long_timeout`. Its exports
        then stop waiting for it.
        """
        return self._is_unchanged_for(now, min(self._timeout, self._long_timeout))

    def is_idle(self, now: float) -> bool:
        """Return whether the run has been unchanged for long enough to release its parser."""
        return self._is_unchanged_for(now, self._idle_timeout) or (self.is_awaiting_files and self.is_overdue(now))

    def is_overdue(self, now: float) -> bool:
        """Return whether an ended run or a copy should have all its files by now, as none has a temporary name."""
        is_copying = self.has_temporary_file or self.missing_files.has_temporary_done_file
        return (
            (self._has_ended or self.is_partial_copy)
            and not is_copying
            and self._is_unchanged_for(now, self._long_timeout)
        )

    def get_next_deadline(self, now: float) -> float:
        """Return the next time at which a timeout expires if the run stays unchanged, or infinity."""
        timeouts = sorted((self._settle_seconds, self._long_timeout, self._timeout, self._idle_timeout))
        deadlines = (self.changed_at + timeout for timeout in timeouts)
        return next((deadline for deadline in deadlines if deadline > now), math.inf)

    def _is_quiet(self, now: float) -> bool:
        """Return whether the run has been unchanged for `_timeout`. A run that awaits files never times out."""
        return self._is_unchanged_for(now, math.inf if self.is_awaiting_files else self._timeout)

    def _is_unchanged_for(self, now: float, seconds: float) -> bool:
        return self.is_one_shot or now >= self.changed_at + seconds


def is_export_deferred(
    age_seconds: float, seconds_since_discovery: float, candidates_due: Iterable[bool], settle_seconds: float
) -> bool:
    """Return whether a new export must wait for its raw data, which a copy may deliver after the export.

    `candidates_due` has one item per run that may hold the same session: whether that run has bytes to read now.
    """
    return age_seconds < settle_seconds or any(
        is_due or seconds_since_discovery < LONG_TIMEOUT_FACTOR / 2 * settle_seconds for is_due in candidates_due
    )
