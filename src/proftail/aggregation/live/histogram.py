"""Duration histograms by workload and op type, with buckets that are the same on every host."""

from collections.abc import Sequence

import numpy as np

from proftail.aggregation.core.names import OTHER
from proftail.aggregation.live.series_table import BoundedSeriesTable
from proftail.common.arrays import sum_by_group
from proftail.parsers.batch import Ints

_BOUNDS_US = (2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 100_000, 1_000_000)
BOUNDS_SECONDS = tuple(bound / 1e6 for bound in _BOUNDS_US)
SERIES_PER_HISTOGRAM = len(_BOUNDS_US) + 3
_BUCKET_COUNT = len(_BOUNDS_US) + 1
# The bounds are whole microseconds, so a lookup table finds the bucket; a binary search is five times slower.
_BUCKET_BY_US = np.searchsorted(_BOUNDS_US, np.arange(_BOUNDS_US[-1] + 2)).astype(np.uint8)


class DurationHistograms(BoundedSeriesTable[int]):
    """The count in each bucket, then the summed nanoseconds, by workload and op type."""

    def __len__(self) -> int:
        return sum(op_type != OTHER for _, op_type in self.rows)

    def add_durations(
        self,
        workload: str,
        op_types: Sequence[str],
        op: Ints,
        duration_ns: Ints,
        time_ns: Ints,
        capacity: int,
        now: float,
    ) -> bool:
        """Count executions, given each op's type and total `time_ns`, creating at most `capacity` series.

        Return whether any op type was counted under `__other__`.
        """
        type_indices = {name: index for index, name in enumerate(dict.fromkeys(op_types))}
        group = np.fromiter(map(type_indices.__getitem__, op_types), np.int64, len(op_types))
        bucket = _BUCKET_BY_US.take((duration_ns + 999) // 1000, mode="clip")
        counts = np.bincount((group * _BUCKET_COUNT)[op] + bucket, minlength=len(type_indices) * _BUCKET_COUNT)
        table = np.column_stack([counts.reshape(-1, _BUCKET_COUNT), sum_by_group(group, time_ns, len(type_indices))])
        has_overflowed = False
        for name in sorted(type_indices, key=lambda name: -table[type_indices[name], -1]):
            if any(sums := table[type_indices[name]].tolist()):
                labels = workload, name
                is_new = labels not in self.rows
                has_overflowed |= (
                    self.add_sums([(labels, capacity > 0), ((workload, OTHER), True)], sums, now) != labels
                )
                capacity -= is_new
        return has_overflowed

    def get_cumulative_buckets(self) -> tuple[list[tuple[str, ...]], list[float]]:
        """Return the series and the cumulative bucket values of a histogram metric family."""
        series = sorted(self.rows)
        table = np.array([self.rows[key].sums for key in series]).reshape(-1, _BUCKET_COUNT + 1)
        values = np.column_stack([table[:, :-1].cumsum(axis=1), table[:, -1] / 1e9])
        return list(series), values.ravel().tolist()
