"""Call counts, sums and latency distributions by group, for `report` and `compare`."""

from collections.abc import Sequence

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.groupby import GroupedSums, SumAccumulator
from proftail.aggregation.core.sketch import DurationSketch
from proftail.parsers.batch import Floats, Ints


def regroup_sums(sums: GroupedSums, group_mapping: Ints) -> GroupedSums:
    """Return `sums` with group `n` merged into the group `group_mapping[n]`."""
    return groupby.sum_by_key(sums | {"key": group_mapping.astype(np.uint64)[sums["key"]]})


class KernelStatistics:
    """Durations are kept exactly for up to `max_exact_calls` calls in all, and in the buckets of `sketch` beyond."""

    def __init__(self, sketch: DurationSketch, max_exact_calls: int = 0) -> None:
        self._sketch = sketch
        self._max_exact_calls = max_exact_calls
        self._call_count = 0
        self._sums = SumAccumulator(*groupby.CALL_COLUMNS)
        self._cells = SumAccumulator("calls", "time")
        self._exact: list[Ints] = []  # Each array has a row of groups and a row of durations.

    def add_calls(
        self, groups: Ints, group_index: Ints, duration_ns: Ints, range_values: Ints, extra_sums: GroupedSums
    ) -> None:
        """Add calls, of which call `i` belongs to the group `groups[group_index[i]]`.

        The columns `min` and `max` track `range_values`. Each column of `extra_sums` is aligned with `groups`.
        """
        sums = groupby.sum_calls(groups, group_index, duration_ns, range_values)
        self._sums.add_table(groupby.sum_by_key(sums | extra_sums))
        self._add_durations(groups[group_index], duration_ns)

    def merge_partial(self, other: KernelStatistics, group_mapping: Ints) -> None:
        """Add the calls of `other`, whose group `n` is the group `group_mapping[n]` here."""
        sums, cells = other.regroup_tables(group_mapping)
        self._sums.add_table(sums)
        self._cells.add_table(cells)
        self._call_count += int(cells["calls"].sum())
        group, duration_ns = other._get_exact_calls()
        self._add_durations(group_mapping[group], duration_ns)

    def get_sums(self) -> GroupedSums:
        """Return `calls`, `time`, `min`, `max` and the extra sums of each group that has calls."""
        return self._sums.get_total()

    def regroup_tables(self, group_mapping: Ints) -> tuple[GroupedSums, GroupedSums]:
        """Return the sums and the sketch cells, with group `n` merged into the group `group_mapping[n]`."""
        cells = self._sketch.renumber_groups(self._cells.get_total(), group_mapping.astype(np.uint64))
        return regroup_sums(self._sums.get_total(), group_mapping), groupby.sum_by_key(cells)

    def compute_quantiles(self, groups: Ints, percents: Sequence[int]) -> list[Floats]:
        """Return, for each of `percents`, the nearest-rank nanoseconds of `groups`, which must all have calls."""
        if self._call_count > self._max_exact_calls:
            return list(self._sketch.compute_quantiles(self._cells.get_total(), groups, percents))
        exact = self._get_exact_calls()
        group, duration_ns = exact[:, np.lexsort(exact[::-1])]
        first = np.searchsorted(group, groups)
        calls = np.searchsorted(group, groups, "right") - first
        return [duration_ns[first + (calls * percent - 1) // 100].astype(np.float64) for percent in percents]

    def _get_exact_calls(self) -> Ints:
        return np.concatenate([np.empty((2, 0), np.int64), *self._exact], axis=1)

    def _add_durations(self, group: Ints, duration_ns: Ints) -> None:
        """Store exact durations by `group`. Beyond `_max_exact_calls` calls, move all of them into the sketch."""
        self._call_count += len(group)
        self._exact.append(np.stack([group, duration_ns]))
        while self._call_count > self._max_exact_calls and self._exact:
            self._cells.add_table(self._sketch.build_cells(*self._exact.pop()))
