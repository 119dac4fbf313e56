"""Sparse tables of sums by 64-bit key, which merge to the same result in any order."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proftail.common.arrays import find_run_starts, get_run_lengths, sum_by_group
from proftail.parsers.batch import Ints, Keys, Mask
from proftail.parsers.state import State, Stateful

GroupedSums = dict[str, NDArray[Any]]
"""Columns of equal length, never changed in place. The column `key` is ascending and unique.

Rows with equal keys are summed, except in the columns of `_REDUCERS` and `_KEY_COLUMNS`.
"""

_REDUCERS: dict[str, np.ufunc] = {"min": np.minimum} | dict.fromkeys(("max", "seen", "role"), np.maximum)
_KEY_COLUMNS = {"key", "kernel"}
CALL_COLUMNS = ("calls", "time", "min", "max")
_MIN_RADIX_SORT_KEYS = 2000
_LOW_BITS = 11  # The low bits of a key, which may contain a bucket number.


def create_empty_table(*columns: str) -> GroupedSums:
    return {name: np.empty(0, np.uint64 if name in _KEY_COLUMNS else np.int64) for name in ("key", *columns)}


def count_rows(table: GroupedSums) -> int:
    return len(table["key"])


def select_rows(table: GroupedSums, rows: Ints | Mask) -> GroupedSums:
    return {name: column[rows] for name, column in table.items()}


def sum_calls(keys: Ints | Keys, group_index: Ints, time: Ints, range_values: Ints) -> GroupedSums:
    """Return `calls`, `time`, and the `min` and `max` of `range_values`. Call `i` belongs to `keys[group_index[i]]`."""
    minimum, maximum = np.full(len(keys), np.iinfo(np.int64).max), np.zeros(len(keys), np.int64)
    np.minimum.at(minimum, group_index, range_values)
    np.maximum.at(maximum, group_index, range_values)
    calls, time = np.bincount(group_index, minlength=len(keys)), sum_by_group(group_index, time, len(keys))
    return {"key": keys.astype(np.uint64), "calls": calls, "time": time, "min": minimum, "max": maximum}


def sort_keys(keys: NDArray[Any]) -> tuple[Ints, NDArray[Any]]:
    """Return the sort order of `keys`, which must not be negative, and the sorted keys.

    NumPy sorts 16-bit numbers by radix, three times as fast as 64-bit ones by comparison. A key is a hash above a
    bucket number, so its top 32 and bottom 16 bits nearly always determine the order.
    """
    order = np.arange(len(keys))
    if len(keys) >= _MIN_RADIX_SORT_KEYS:
        bits = int(keys.max()).bit_length()
        shifts = sorted({0, max(bits - 32, 0), max(bits - 16, 0)})
        order = np.lexsort([(keys >> shift).astype(np.uint16) for shift in shifts])
        keys = keys[order]
        if (keys[1:] >= keys[:-1]).all():
            return order, keys
    final_order = np.argsort(keys, kind="stable")
    return order[final_order], keys[final_order]


def sum_by_key(rows: GroupedSums) -> GroupedSums:
    """Return `rows` summed by key. Their keys may be unsorted and may repeat."""
    return _reduce_sorted(rows, *sort_keys(rows["key"]))


def _reduce_sorted(rows: GroupedSums, order: Ints, keys: Keys) -> GroupedSums:
    """Combine the `rows` with equal keys. `order` sorts them, and `keys` are their sorted keys."""
    starts = find_run_starts(keys)
    first = order[starts]
    table = select_rows(rows, first)
    if len(starts) < len(keys):
        # `reduceat` has an overhead for every run, and most runs here have one or two rows.
        repeats = np.flatnonzero(keys[1:] == keys[:-1])
        group_index, source = repeats - np.arange(len(repeats)), order[repeats + 1]
        for name in rows.keys() - _KEY_COLUMNS:
            _REDUCERS.get(name, np.add).at(table[name], group_index, rows[name][source])
    return table


def merge_tables(tables: Iterable[GroupedSums]) -> GroupedSums:
    """Return the sum by key of one or more `tables`. A column that a table lacks counts as zeros."""
    table_list = list(tables)
    non_empty = [table for table in table_list if count_rows(table)] or table_list[:1]
    if len(non_empty) == 1:
        return non_empty[0]
    dtypes = {name: column.dtype for table in non_empty for name, column in table.items()}
    joined = {
        name: np.concatenate([t[name] if name in t else np.zeros(count_rows(t), dtype) for t in non_empty])
        for name, dtype in dtypes.items()
    }
    order = np.argsort(joined["key"], kind="stable")  # The stable sort merges sorted runs in linear time.
    return _reduce_sorted(joined, order, joined["key"][order])


def locate_keys(keys: Keys, query_keys: Keys) -> tuple[Ints, Mask]:
    """Return the index of each of `query_keys` in the ascending `keys`, and whether it is present."""
    if not len(keys):
        return np.zeros(len(query_keys), np.int64), np.zeros(len(query_keys), np.bool_)
    rows = np.minimum(np.searchsorted(keys, query_keys), len(keys) - 1)
    return rows, keys[rows] == query_keys


def lookup_values(table: GroupedSums, column: str, query_keys: Keys, default: float = np.nan) -> NDArray[Any]:
    """Return the value of `column` for each of `query_keys`, or `default` for a missing key."""
    if not count_rows(table):
        return np.full(len(query_keys), default)
    rows, is_present = locate_keys(table["key"], query_keys)
    return np.where(is_present, table[column][rows], default)


def compress_table(table: GroupedSums) -> State:
    """Return `table` in about a quarter of the bytes, with run-length encoded hashes and the smallest integer types."""

    def downcast_integers(values: NDArray[Any]) -> NDArray[Any]:
        if values.dtype.kind == "f" or values.min(initial=0) < 0:
            return values
        return values.astype(np.min_scalar_type(values.max(initial=0)))

    def encode_runs(hashes: Keys) -> list[NDArray[Any]]:
        high = hashes >> _LOW_BITS
        starts = find_run_starts(high)
        lengths = downcast_integers(get_run_lengths(starts, len(high)))
        return [high[starts], lengths, downcast_integers(hashes & (1 << _LOW_BITS) - 1)]

    return {c: encode_runs(v) if c in _KEY_COLUMNS else downcast_integers(v) for c, v in table.items()}


def decompress_table(state: State) -> GroupedSums:
    """Return the table that `compress_table` encoded as `state`."""
    table = {}
    for name, column in state.items():
        if name in _KEY_COLUMNS:
            high, lengths, low = column
            table[name] = np.repeat(high, lengths) << _LOW_BITS | low
        else:
            table[name] = column if column.dtype.kind == "f" else column.astype(np.int64)
    return table


class SumAccumulator(Stateful):
    """A table that sums added tables. They are merged only when they exceed twice its size, so the cost is
    amortized.
    """

    def __init__(self, *columns: str) -> None:
        self._parts = [create_empty_table(*columns)]
        self.row_count = 0  # An upper bound on the size of the total.

    def add_table(self, table: GroupedSums) -> None:
        """Queue `table`, and merge the queued tables once they have over three times the rows of the first."""
        self._parts.append(table)
        self.row_count += count_rows(table)
        if self.row_count > 3 * count_rows(self._parts[0]):
            self.get_total()

    def get_total(self) -> GroupedSums:
        """Merge the pending tables and return the result."""
        self.replace_total(merge_tables(self._parts))
        return self._parts[0]

    def replace_total(self, table: GroupedSums) -> None:
        self._parts = [table]
        self.row_count = count_rows(table)

    def save_state(self) -> State:
        return compress_table(self.get_total())

    def restore_state(self, state: State) -> None:
        self.replace_total(decompress_table(state))
