"""Records which executions of a session a run has counted, so that another read can add only the rest.

An execution is identified by its device and start time. Start times are stored as intervals in which every execution
was counted. The latest are stored individually, because a task that started among them may not have ended yet.
"""

import msgspec
import numpy as np
from msgspec import field

from proftail.common.intervals import IntervalSet
from proftail.parsers.batch import Ints, Mask

RECENT_COUNT = 64
MAX_SPANS = 4096  # Above this the narrowest gaps are closed, and executions in them are never counted.
MAX_SPANS_WHEN_COMPLETE = 96


def _create_empty_rows() -> Ints:
    return np.empty((0, 2), np.int64)


class Coverage(msgspec.Struct):
    """The counted executions of one device."""

    spans: IntervalSet = field(default_factory=IntervalSet, name="spans")
    recent_executions: Ints = field(
        default_factory=_create_empty_rows, name="recent"
    )  # Rows of (start_ns, is_counted).
    # The start time from which the next executions extend the last interval, or 0.
    open_span_ns: int = field(default=0, name="open_at")
    latest_step_ns: int = field(default=0, name="latest_step")
    latest_unattributed_ns: int = field(default=0, name="latest_unattributed")

    @property
    def is_empty(self) -> bool:
        return not (len(self.spans) or self.recent_executions[:, 1].any())

    def add_executions(self, start_ns: Ints, is_counted: Mask) -> None:
        """Add the next consecutive executions. Those that are not counted leave gaps."""
        starts = np.concatenate([self.recent_executions[:, 0], start_ns])
        counted = np.concatenate([self.recent_executions[:, 1] > 0, is_counted])
        order = np.argsort(starts, kind="stable")
        starts, counted = starts[order], counted[order]
        self.recent_executions = np.c_[starts[-RECENT_COUNT:], counted[-RECENT_COUNT:]]
        starts, counted = starts[:-RECENT_COUNT], counted[:-RECENT_COUNT]
        if not len(starts):
            return
        if self.open_span_ns:
            index = np.searchsorted(starts, self.open_span_ns)
            starts, counted = np.insert(starts, index, self.open_span_ns), np.insert(counted, index, True)
        edges = np.flatnonzero(np.diff(counted, prepend=False, append=False)).reshape(-1, 2)
        self._add_spans(starts[edges - (0, 1)])
        self.open_span_ns = int(starts[-1]) * bool(counted[-1])

    def add_isolated(self, start_ns: Ints) -> None:
        """Add counted executions between which others may have been lost."""
        self.mark_gap()
        self._add_spans(np.c_[start_ns, start_ns])

    def mark_gap(self) -> None:
        """Record that executions were lost before the next call of `add_executions`."""
        self._add_spans(self._get_recent_spans())
        self.recent_executions, self.open_span_ns = _create_empty_rows(), 0

    def merge_coverage(self, other: Coverage) -> None:
        self._add_spans(np.vstack([other.spans.bounds, other._get_recent_spans()]))
        self.latest_step_ns = max(self.latest_step_ns, other.latest_step_ns)
        self.latest_unattributed_ns = max(self.latest_unattributed_ns, other.latest_unattributed_ns)

    def contains_starts(self, start_ns: Ints, tolerance_ns: int = 0, ignore_gaps: bool = False) -> Mask:
        """Return which of `start_ns` were counted. With `ignore_gaps`, all between the first and the last were."""
        return self.spans.merge_intervals(self._get_recent_spans(), 1 if ignore_gaps else None).contains_values(
            start_ns, tolerance_ns
        )

    def compact_spans(self) -> None:
        """Close the narrowest gaps, to reduce the stored size of a complete run."""
        self.spans = IntervalSet(self.spans.bounds, MAX_SPANS_WHEN_COMPLETE)

    def _get_recent_spans(self) -> Ints:
        spans: Ints = self.recent_executions[self.recent_executions[:, 1] > 0][:, [0, 0]]
        return spans

    def _add_spans(self, bounds: Ints) -> None:
        self.spans = self.spans.merge_intervals(bounds, MAX_SPANS)


def merge_coverages(*coverages: dict[int, Coverage]) -> dict[int, Coverage]:
    """Return the union of `coverages` for each device."""
    union: dict[int, Coverage] = {}
    for by_device in coverages:
        for device, coverage in by_device.items():
            union.setdefault(device, Coverage()).merge_coverage(coverage)
    return union
