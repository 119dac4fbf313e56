"""Duration histograms of many groups at once, with buckets that grow by a constant factor.

A *cell* is one bucket of one group. Its key has the group's number in the high bits and the bucket's in the low bits.
Only non-empty cells use memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.groupby import GroupedSums
from proftail.common.arrays import find_run_starts, get_run_lengths
from proftail.parsers.batch import Floats, Ints, Keys


@dataclass(frozen=True)
class DurationSketch:
    """A bucket layout. It must never change, since stored cells depend on it."""

    growth: float
    bits: int  # The key bits of the bucket. The others are the group's.
    first_bucket: int = 0  # The bucket of one nanosecond.

    @property
    def last_bucket(self) -> int:
        return (1 << self.bits) - 1

    def compute_cell_keys(self, group: Ints | Keys, duration_ns: Ints | Floats) -> Keys:
        """Return each duration's cell key: `group` in the high bits and its logarithmic bucket in the low `bits`."""
        position = np.log(np.maximum(duration_ns, 0.5)) * (1 / math.log(self.growth)) + self.first_bucket
        keys: Keys = group.astype(np.uint64) << np.uint64(self.bits)
        keys |= np.clip(position, 0, self.last_bucket).astype(np.uint64)
        return keys

    def build_cells(self, group: Ints | Keys, duration_ns: Ints, **group_columns: Ints) -> GroupedSums:
        """Return cells with `calls`, `time` and `group_columns`, each of which is constant within a group."""
        order, keys = groupby.sort_keys(self.compute_cell_keys(group, duration_ns))
        starts = find_run_starts(keys)
        calls = get_run_lengths(starts, len(keys))
        time = np.diff(np.cumsum(duration_ns[order])[starts + calls - 1], prepend=0)
        cells: GroupedSums = {"key": keys[starts], "calls": calls, "time": time}
        return cells | {name: column[order[starts]] for name, column in group_columns.items()}

    def find_groups(self, cells: GroupedSums) -> tuple[Keys, Ints, Ints]:
        """Return the groups, the index of each group's first cell, and each cell's index into the groups."""
        cell_groups = cells["key"] >> self.bits
        starts = find_run_starts(cell_groups)
        group_index = np.zeros(len(cell_groups), np.int64)
        group_index[starts[1:]] = 1
        return cell_groups[starts].astype(np.uint64), starts, np.cumsum(group_index)

    def renumber_groups(self, cells: GroupedSums, groups: Keys) -> GroupedSums:
        """Return `cells` with group `n` renumbered to `groups[n]`. Unless those ascend, pass the result to
        `sum_by_key`.
        """
        keys = cells["key"]
        return cells | {"key": groups[keys >> self.bits] << self.bits | keys & self.last_bucket}

    def find_quantile_cells(self, cells: GroupedSums, groups: Ints | Keys, percents: Sequence[int]) -> Ints:
        """Return the index of the nearest-rank cell for each of `percents` and `groups`, which must all have calls."""
        before = np.append(0, np.cumsum(cells["calls"]))
        lowest = groups.astype(np.uint64) << self.bits
        first = before[np.searchsorted(cells["key"], lowest)]
        calls = before[np.searchsorted(cells["key"], lowest | self.last_bucket, "right")] - first
        ranks: Ints = first - np.outer(percents, -calls) // 100
        return np.searchsorted(before, ranks) - 1

    def compute_quantiles(self, cells: GroupedSums, groups: Ints | Keys, percents: Sequence[int]) -> Floats:
        """Return the midpoints of the nearest-rank cells in nanoseconds. The caller clips them to the true range."""
        bucket = (cells["key"][self.find_quantile_cells(cells, groups, percents)] & self.last_bucket).astype(np.int64)
        middle = self.growth ** (bucket - self.first_bucket) * 2 * self.growth / (1 + self.growth)
        return np.where(bucket < self.first_bucket, 0.0, middle)


LATENCY_SKETCH = DurationSketch(1.0199, 11, first_bucket=1)  # A bucket's midpoint is within 1% of every duration in it.
