"""Decides whether a missing record can still arrive. No other module of the parser decides that.

The decision uses each stream's latest timestamp and the reader's `ReadStatus`.
"""

from typing import ClassVar

import numpy as np

from proftail.parsers.base import ReadStatus
from proftail.parsers.batch import Ints, Mask
from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.files import NAMES, TASKS, TYPES
from proftail.parsers.state import Stateful

# Threads share a stream, and a launch is written only when it ends. A stream is complete up to a timestamp on all
# threads once it has a record this much later.
_DISORDER_SECONDS = 0.5
_WRITER_LAG_SECONDS = 2.0  # The slowest streams, the dictionaries, are written every second.
_MAX_TASKS_PER_SECOND = 150_000
DICTIONARY_STREAMS = {NAMES, TYPES}


class StreamWatermarks(Stateful):
    """Tracks the read position of each stream, and the streams that have missing records."""

    SAVED: ClassVar = {"fed": "consumed_bytes", "newest": "latest_ticks"}

    def __init__(self) -> None:
        self.read_status = ReadStatus({})
        self.consumed_bytes: dict[str, int] = {}  # The bytes consumed, by stream.
        self.latest_ticks: dict[str, int] = {}  # The host tick of each host stream's last record.
        self.ticks_per_second = 0.0
        self.has_ended = False  # Every directory of the run has its `end_info` file.
        self.incomplete_streams: set[str] = set()  # Streams that lack mandatory records.
        self._last_total_bytes = 0

    @property
    def is_final(self) -> bool:
        """Whether to emit all remaining rows without waiting for more data."""
        return self.read_status.overdue or self.read_status.complete

    @property
    def disorder_ticks(self) -> int:
        return round(_DISORDER_SECONDS * self.ticks_per_second)

    def refresh_incomplete_streams(self) -> None:
        """Clear `incomplete_streams` before a drain, if new bytes arrived or the run is quiet.

        Some missing records are detected only in a quiet run, so entries persist otherwise.
        """
        previous_total, self._last_total_bytes = self._last_total_bytes, sum(self.consumed_bytes.values())
        if self.read_status.quiet or self._last_total_bytes != previous_total:
            self.incomplete_streams.clear()

    def is_drained(self, *streams: str) -> bool:
        """Return whether `streams` have no unread bytes on disk."""
        return not any(map(self.read_status.unread_bytes.get, streams))

    def is_idle(self, *streams: str) -> bool:
        """Return whether `streams` are drained and the reader currently expects no more data from them."""
        read_status = self.read_status
        return self.is_drained(*streams) and (read_status.quiet or all(map(read_status.is_stream_idle, streams)))

    def is_complete_until(self, ticks: Ints, *streams: str) -> Mask:
        """Return, for each of `ticks`, whether the time-ordered `streams` are complete up to it or have timed out."""
        latest_tick = max(self.latest_ticks.get(stream, 0) for stream in streams)
        is_past: Mask = ticks < latest_tick - self.disorder_ticks
        return is_past | self.is_timed_out(ticks, *streams)

    def is_timed_out(self, ticks: Ints, *streams: str) -> Mask:
        """Return, for each of `ticks`, whether to stop waiting for its records in `streams`.

        An idle stream may receive a record at any time, but not for a task that is older than the writer's lag.
        """
        is_idle = self.is_idle(*streams)
        if not is_idle or self.read_status.quiet or self.read_status.is_stream_idle(TASKS):
            return np.full(len(ticks), is_idle)
        return self.is_older_than_lag(ticks)

    def require_records(self, is_missing: Mask, ticks: Ints, stream: str, is_truncated: bool = False) -> Mask:
        """Return the rows of `is_missing` that must wait even in a quiet run, because they lack a mandatory record.

        Unless writer lag explains the absence, the run is being copied or has lost files, and `stream` is added to
        `incomplete_streams`. `is_truncated` means that `stream` ends in the middle of a write.
        """
        if is_missing.any() and self.is_drained(stream):
            ticks = ticks[is_missing]
            lag_seconds = _WRITER_LAG_SECONDS if stream in DICTIONARY_STREAMS else _DISORDER_SECONDS
            exceeds_lag = np.ptp(ticks) > lag_seconds * self.ticks_per_second
            is_proven = self.has_ended or is_truncated or stream not in self.consumed_bytes or exceeds_lag
            if is_proven or self.is_older_than_lag(ticks, lag_seconds).any():
                self.incomplete_streams.add(stream)
        return is_missing & (self.read_status.quiet and not self.is_final)

    def is_older_than_lag(self, ticks: Ints, lag_seconds: float = _WRITER_LAG_SECONDS) -> Mask:
        """Return, for each of `ticks`, whether it is more than `lag_seconds` older than the host's latest task."""
        unread_tasks = self.read_status.unread_bytes.get(TASKS, 0) / layouts.TASK_TRACK.size
        ahead_seconds = unread_tasks / _MAX_TASKS_PER_SECOND - lag_seconds
        return ticks < self.latest_ticks.get(TASKS, 0) + round(ahead_seconds * self.ticks_per_second)
