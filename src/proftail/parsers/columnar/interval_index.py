"""Indexes for the joins: lookup by enclosing interval, and by key and time."""

import numpy as np

from proftail.common.arrays import group_rows, mark_run_starts, take_or_default
from proftail.parsers.batch import Ints

MAX_NESTING = 32


class IntervalIndex:
    """Finds the innermost interval that contains a timestamp on the same thread."""

    def __init__(self, thread: Ints, begin: Ints, end: Ints) -> None:
        self._layers: dict[int, list[tuple[Ints, Ints, Ints]]] = {}
        for thread_id, rows in group_rows(thread):
            if (np.diff(begin[rows]) <= 0).any():
                rows = rows[np.lexsort((-end[rows], begin[rows]))]
            layers = self._layers[thread_id] = []
            # Remove the outermost intervals repeatedly, so that no intervals nest within one layer.
            while len(rows) and len(layers) < MAX_NESTING:
                ends = end[rows]
                outermost = ends == np.maximum.accumulate(ends)
                layers.append((rows[outermost], begin[rows[outermost]], ends[outermost]))
                rows = rows[~outermost]

    def find_enclosing(self, thread: Ints, time: Ints) -> Ints:
        """Return the index of the enclosing interval for each `thread` and `time`, or -1. Bounds are inclusive."""
        interval_indexes = np.full(len(time), -1)
        for thread_id, query_rows in group_rows(thread) if self._layers else ():
            selection = slice(None) if len(query_rows) == len(time) else query_rows
            query_times, inner = time[selection], interval_indexes[selection]
            for rows, begins, ends in self._layers.get(thread_id, ()):
                nearest = _count_up_to(begins, query_times) - 1
                np.copyto(inner, rows[nearest], where=(nearest >= 0) & (query_times <= ends[nearest]))
            interval_indexes[selection] = inner
        return interval_indexes


def _count_up_to(ascending: Ints, values: Ints) -> Ints:
    """Return `np.searchsorted(ascending, values, "right")`. For many sorted `values`, a merge is twice as fast."""
    if 2 * len(values) < len(ascending) or (values[1:] < values[:-1]).any():
        return np.searchsorted(ascending, values, "right")
    merged = np.argsort(np.concatenate([ascending, values]), kind="stable")
    return np.flatnonzero(merged >= len(ascending)) - np.arange(len(values))


class KeyTimeIndex:
    """An index of rows sorted by key and then by time."""

    def __init__(self, keys: Ints, times: Ints) -> None:
        # Ids increase, so the keys are almost sorted and the stable sort is almost linear.
        self.order = np.argsort(keys, kind="stable")
        sorted_keys = keys[self.order]
        starts = mark_run_starts(sorted_keys)
        self._times = times[self.order]
        if (~starts[1:] & (np.diff(self._times) < 0)).any():
            self.order = np.lexsort((times, keys))
            self._times = times[self.order]
        self._keys = sorted_keys[starts]
        self._bounds = np.append(np.flatnonzero(starts), len(keys))

    def find_ranges(self, keys: Ints, times: Ints) -> tuple[Ints, Ints]:
        """Return, for each query, the range in `order` of the rows with its key and a time at or before its time."""
        if not len(self._keys):
            return np.zeros_like(keys), np.zeros_like(keys)
        group = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        first = self._bounds[group]
        stop = np.where(self._keys[group] == keys, self._bounds[group + 1], first)
        partial_ranges = np.flatnonzero((stop > first) & (self._times[stop - 1] > times))
        # Run a vectorised binary search over those ranges.
        low, high, limit = first[partial_ranges], stop[partial_ranges] - 1, times[partial_ranges]
        while (low < high).any():
            middle = (low + high) >> 1
            is_before = self._times[middle] <= limit
            low = np.where(is_before, middle + 1, low)
            high = np.where(is_before, high, middle)
        stop[partial_ranges] = low
        return first, stop

    def find_latest(self, keys: Ints, times: Ints) -> Ints:
        """Return the index of the last row with each of `keys` at or before each of `times`, or -1."""
        first, stop = self.find_ranges(keys, times)
        return take_or_default(self.order, np.where(stop > first, stop - 1, -1), -1)
