"""Breaks down one device's time in one run into compute, exposed communication and idle time."""

from typing import ClassVar, NamedTuple

import numpy as np

from proftail.aggregation.core import idle
from proftail.aggregation.core.execution_table import ExecutionTable, build_execution_table, sort_by_start
from proftail.aggregation.core.idle import IdleGaps, Intervals
from proftail.parsers.batch import END_OF_TIME, Batch, ExecutionKind, Ints
from proftail.parsers.state import Stateful

MAX_BUFFERED_INTERVALS = 65_536
_NO_INTERVALS: Ints = np.empty((2, 0), np.int64)


class TimeBreakdown(NamedTuple):
    """Profiled nanoseconds by what the device was doing."""

    compute_ns: int = 0
    communication_ns: int = 0  # Only where no compute overlaps it.
    idle_ns: int = 0
    host_ns: int = 0  # `host_ns` and `queued_ns` are parts of `idle_ns`.
    queued_ns: int = 0

    @property
    def profiled_ns(self) -> int:
        return self.compute_ns + self.communication_ns + self.idle_ns

    @property
    def idle_causes(self) -> dict[str, int]:
        unknown = self.idle_ns - self.host_ns - self.queued_ns
        return dict(zip(idle.IDLE_CAUSES, (self.host_ns, self.queued_ns, unknown), strict=True))

    def add_breakdown(self, other: TimeBreakdown) -> TimeBreakdown:
        return TimeBreakdown(*(left + right for left, right in zip(self, other, strict=True)))


class FinalizedInterval(NamedTuple):
    """An interval of profiled time that no later row can change. It never ends inside an idle gap."""

    start_ns: int
    end_ns: int
    compute: Ints  # Disjoint intervals: a row of starts and a row of ends.
    busy: Ints  # The same for compute and communication together.
    rows: ExecutionTable  # The executions that start in it, in order.
    gaps: IdleGaps

    def compute_breakdown(self, start_ns: int = 0, end_ns: int = END_OF_TIME) -> TimeBreakdown:
        """Return the breakdown of the part of the interval from `start_ns` to `end_ns`."""
        start, end = max(start_ns, self.start_ns), min(end_ns, self.end_ns)
        if start >= end:
            return TimeBreakdown()
        parts = (self.compute, self.busy, self.gaps.host, self.gaps.queued)
        compute, busy, host, queued = (_measure_overlap(intervals, start, end) for intervals in parts)
        return TimeBreakdown(compute, busy - compute, end - start - busy, host, queued)

    def compute_cumulative_breakdown(self, times_ns: Ints) -> list[Ints]:
        """Return each field of the breakdown, accumulated until each of `times_ns`. Only differences are meaningful."""
        times = times_ns.clip(self.start_ns, self.end_ns)
        parts = (self.compute, self.busy, self.gaps.host, self.gaps.queued)
        compute, busy, host, queued = (_measure_cumulative_overlap(intervals, times) for intervals in parts)
        return [compute, busy - compute, times - self.start_ns - busy, host, queued]


def _measure_overlap(intervals: Intervals, start: int, end: int) -> int:
    """Return how much of the time from `start` to `end` lies in `intervals`."""
    part = slice(np.searchsorted(intervals[1], start, "right"), np.searchsorted(intervals[0], end))
    starts, ends = intervals[0][part], intervals[1][part]
    if not len(starts):
        return 0
    outside = max(start - int(starts[0]), 0) + max(int(ends[-1]) - end, 0)
    return int((ends - starts).sum()) - outside


def _measure_cumulative_overlap(intervals: Intervals, times: Ints) -> Ints:
    """Return how much time before each of `times` lies in `intervals`."""
    started_count = np.searchsorted(intervals[0], times)
    total = np.append(0, np.cumsum(intervals[1] - intervals[0]))[started_count]
    covered: Ints = total - np.maximum(np.append(0, intervals[1])[started_count] - times, 0)
    return covered


def _compute_union(intervals: Ints, starts: Ints, ends: Ints) -> Ints:
    """Return the union of the disjoint `intervals` with those from `starts` to `ends`."""
    if not len(starts):
        return intervals
    # Sorted separately, starts and ends still give the union: a gap is where the k-th end precedes the next start. Rows
    # are nearly in order, which makes the stable sort fast.
    bounds = np.empty((2, intervals.shape[1] + len(starts)), np.int64)
    np.concatenate([intervals[0], starts], out=bounds[0])
    np.concatenate([intervals[1], ends], out=bounds[1])
    bounds.sort(kind="stable")
    edge = np.ones(bounds.shape[1] + 1, np.bool_)
    np.greater(bounds[0, 1:], bounds[1, :-1], out=edge[1:-1])
    return bounds if edge.all() else np.stack([bounds[0][edge[:-1]], bounds[1][edge[1:]]])


class DeviceTimeline(Stateful):
    """Breaks down the time from the first kernel's or collective's start to the last one's end.

    Time is finalized only up to a batch's horizon, so it is never revised and does not depend on batch boundaries. Past
    `MAX_BUFFERED_INTERVALS` the oldest time is finalized early. Unattributed tasks count as compute but never start or
    extend the span. Time across lost records is excluded.
    """

    SAVED: ClassVar = {
        "compute": "_compute",
        "busy": "_busy",
        "rows": "_rows",
        "settled_ns": "_finalized_ns",
        "first_ns": "_first_ns",
        "last_ns": "_last_ns",
        "anchor_ns": "_anchor_ns",
        "envelope_ns": "_envelope_ns",
    }

    def __init__(self) -> None:
        self._compute = self._busy = _NO_INTERVALS
        self._rows = ExecutionTable()
        self._finalized_ns = 0
        self._first_ns = END_OF_TIME
        self._last_ns = 0
        self._anchor_ns = 0
        self._envelope_ns = END_OF_TIME

    def add_batch(
        self, batch: Batch, kinds: Ints, latest_ns: int = END_OF_TIME, token: Ints | None = None
    ) -> list[FinalizedInterval]:
        """Add `batch` with each row's `ExecutionKind` and `token`, and return the intervals that it finalized.

        Rows without a timestamp, or that end after `latest_ns`, are ignored.
        """
        finalized = []
        if batch.after_gap:
            finalized += self.flush_intervals()
            self._first_ns = END_OF_TIME
        self._anchor_ns = batch.clock_anchor_ns or self._anchor_ns
        if len(kinds):
            self._buffer_rows(build_execution_table(batch, kinds if token is None else token), kinds, latest_ns)
        horizon = batch.horizon_ns
        if len(self._rows) > MAX_BUFFERED_INTERVALS:
            horizon = max(horizon, int(self._rows.start[-MAX_BUFFERED_INTERVALS]))
        return finalized + self._finalize_until(horizon)

    @property
    def finalized_span(self) -> tuple[int, int]:
        """The start and end of the time that rows no longer affect. It is empty until some time is finalized."""
        return (self._first_ns, self._finalized_ns) if self._first_ns < self._finalized_ns else (0, 0)

    def extend_span(self, end_ns: int) -> None:
        """Extend the span to `end_ns`, where a task of another timeline starts. The time until then is idle."""
        bound = np.array([end_ns])
        self._busy, self._last_ns = _compute_union(self._busy, bound, bound), end_ns

    def include_earlier_span(self, start_ns: int) -> None:
        """Record that another timeline has finalized the time from `start_ns` to the start of this span."""
        self._first_ns = min(self._first_ns, start_ns)

    def flush_intervals(self) -> list[FinalizedInterval]:
        """Finalize and return all buffered time. Later rows may still extend the span."""
        return self._finalize_until(END_OF_TIME)

    def _buffer_rows(self, rows: ExecutionTable, kinds: Ints, latest_ns: int) -> None:
        """Buffer the kernels, collectives and unattributed tasks of `rows`, and extend the profiled span and the
        compute and busy intervals. Skip rows with an invalid time or an end after `latest_ns`.
        """
        starts, ends = rows.start, rows.end
        has_valid_time = (starts > 0) & (ends >= starts) & (ends <= latest_ns)
        kernel, collective, unattributed = (
            has_valid_time & (kinds == int(kind))
            for kind in (ExecutionKind.KERNEL, ExecutionKind.COLLECTIVE, ExecutionKind.UNATTRIBUTED)
        )
        spanning = kernel | collective
        self._first_ns = int(starts[spanning].min(initial=self._first_ns))
        self._last_ns = int(ends[spanning].max(initial=self._last_ns))
        compute = kernel | unattributed
        busy = compute | collective
        self._compute = _compute_union(self._compute, starts[compute], ends[compute])
        self._busy = _compute_union(self._busy, starts[busy], ends[busy])
        self._rows = sort_by_start(self._rows + rows[busy])

    def _finalize_until(self, horizon_ns: int) -> list[FinalizedInterval]:
        """Finalize the buffered time before `horizon_ns`, and return it as at most one interval."""
        start, before = max(self._finalized_ns, self._first_ns), min(horizon_ns, self._last_ns + 1)
        busy = self._busy[:, : np.searchsorted(self._busy[0], before)]
        # A gap is finalized only with the task that ends it, which determines its cause.
        end = max(start, min(horizon_ns, self._last_ns, int(busy[1, -1]) if busy.size else 0))
        started_count = int(np.searchsorted(self._rows.start, before))
        rows, self._rows = self._rows[:started_count], self._rows[started_count:][-MAX_BUFFERED_INTERVALS:]
        finalized = []
        if start < END_OF_TIME and (start < end or started_count):
            self._anchor_ns, self._finalized_ns = self._anchor_ns or start, end
            arrived, self._envelope_ns = idle.estimate_arrival_times(rows, self._anchor_ns, self._envelope_ns)
            gaps = idle.find_idle_gaps(busy, start, rows, arrived)
            finalized = [FinalizedInterval(start, end, self._compute, busy, rows, gaps)]
        self._compute, self._busy = (
            intervals[:, np.searchsorted(intervals[1], self._finalized_ns, "right") :][
                :, -MAX_BUFFERED_INTERVALS:
            ].copy()
            for intervals in (self._compute, self._busy)
        )
        return finalized
