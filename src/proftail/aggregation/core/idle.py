"""Attributes idle time to its cause: the next kernel had not been launched, or it waited in the queue."""

from typing import NamedTuple

import numpy as np

from proftail.aggregation.core.execution_table import ExecutionTable
from proftail.parsers.batch import END_OF_TIME, Ints, Mask

IDLE_CAUSES = ("host", "queued", "unknown")
_DRIFT_DIVISOR = 10_000  # The host and device clocks may drift by 1 ns in this many.
_MAX_OFFSET_NS = 100_000  # The maximum clock offset at the time of synchronization.
_IMPLAUSIBLE_NS = 1_000_000  # A launch this much later than the task's start belongs to another task.

Intervals = Ints | tuple[Ints, Ints]  # Disjoint and ascending: their starts, and their ends.


class IdleGaps(NamedTuple):
    """Idle intervals in ascending order. Each is host-bound until `launched_ns`, and queued afterwards.

    If the next task has no launch time, `has_launch_time` is False and `launched_ns` is the gap's start.
    """

    start_ns: Ints
    launched_ns: Ints
    end_ns: Ints
    has_launch_time: Mask
    next_row: Ints  # The index of the row that ends the gap, in the finalized interval's rows.

    @property
    def host(self) -> Intervals:
        return self.start_ns, self.launched_ns

    @property
    def queued(self) -> Intervals:
        return self.launched_ns, np.where(self.has_launch_time, self.end_ns, self.launched_ns)


def estimate_arrival_times(rows: ExecutionTable, anchor_ns: int, envelope: int) -> tuple[Ints, int]:
    """Return each row's earliest possible start on the device clock, negative if unknown, and the new `envelope`.

    The clock offset is the running minimum of `start - launch`, which may rise with the drift. It is capped, or a queue
    that never empties would be mistaken for a clock error. `envelope` carries that minimum between calls, and is
    initially `END_OF_TIME`.
    """
    drift = np.abs(rows.start - anchor_ns) // _DRIFT_DIVISOR
    delay = rows.start - rows.launch - drift
    has_launch_time = (rows.launch > 0) & (delay > -_IMPLAUSIBLE_NS - 2 * drift)
    min_delay = np.minimum.accumulate(np.where(has_launch_time, delay, END_OF_TIME))
    np.minimum(min_delay, min(envelope, _MAX_OFFSET_NS), out=min_delay)
    return np.where(has_launch_time, rows.launch + min_delay + drift, -1), int(min_delay.min(initial=envelope))


def find_idle_gaps(busy: Ints, start_ns: int, rows: ExecutionTable, arrived_ns: Ints) -> IdleGaps:
    """Return the gap before each of the disjoint `busy` intervals, from `start_ns` on."""
    ends = busy[0, np.searchsorted(busy[0], start_ns, "right") :]
    starts = np.maximum(np.append(start_ns, busy[1])[busy.shape[1] - len(ends) : -1], start_ns)
    following = np.searchsorted(rows.start, ends)
    arrived = np.append(arrived_ns, -1)[following]
    has_launch_time = (arrived >= 0) & (np.append(rows.start, -1)[following] == ends)
    return IdleGaps(
        starts, np.where(has_launch_time, arrived.clip(starts, ends), starts), ends, has_launch_time, following
    )
