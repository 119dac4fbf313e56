"""NumPy helpers for grouping rows and for runs of equal values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_SLOT_BITS = 14
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def take_or_default(column: NDArray[Any], indexes: Ints, default: int = 0) -> Ints:
    """Return `column[indexes]`, with `default` where an index is -1."""
    values: Ints = np.concatenate([column, [default]]).take(indexes)
    return values


def mark_run_starts(*columns: NDArray[Any]) -> Mask:
    """Return True for each row that differs from the previous row in any of `columns`."""
    is_start = np.zeros(len(columns[0]), np.bool_)
    is_start[:1] = True
    for column in columns:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start


def mark_run_ends(*columns: NDArray[Any]) -> Mask:
    """Return True for each row that differs from the next row in any of `columns`."""
    is_start = mark_run_starts(*columns)
    return np.concatenate([is_start[1:], is_start[:1]])


def find_run_starts(*columns: NDArray[Any]) -> Ints:
    """Return the index of the first row of each run of equal rows."""
    return np.flatnonzero(mark_run_starts(*columns))


def get_run_lengths(start_indexes: Ints, row_count: int) -> Ints:
    """Return the length of each run, where the last run ends at `row_count`."""
    lengths: Ints = np.append(start_indexes[1:], row_count)[: len(start_indexes)] - start_indexes
    return lengths


def enumerate_runs(lengths: Ints) -> Ints:
    """Return each row's index within its run: `lengths` [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(int(lengths.sum())) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def count_leading_true(mask: Mask) -> int:
    """Return the number of elements before the first False."""
    return len(mask) if mask.all() else int(mask.argmin())


def sum_by_group(group_indexes: Ints, values: Ints, group_count: int) -> Ints:
    """Return the exact integer sum of `values` for each group from 0 to `group_count` - 1."""
    sums = np.zeros(group_count, np.int64)
    np.add.at(sums, group_indexes, values)
    return sums


def group_rows(values: Ints) -> list[tuple[int, Ints]]:
    """Return each distinct value, in ascending order, with the indexes of its rows."""
    if not len(values):
        return []
    minimum, maximum = int(values.min()), int(values.max())
    if minimum == maximum:
        return [(minimum, np.arange(len(values)))]
    # NumPy sorts 16-bit keys by radix.
    keys = (values - minimum).astype(np.uint16) if maximum - minimum <= 0xFFFF else values
    order = np.argsort(keys, kind="stable")
    starts = find_run_starts(keys[order])
    return list(zip(values[order[starts]].tolist(), np.split(order, starts[1:]), strict=True))


def factorize_keys(keys: Ints) -> tuple[Ints, Ints]:
    """Return one row index for each distinct key, and each row's group index. It is fastest for few distinct keys."""
    slots = (keys.view(np.uint64) * _HASH_MULTIPLIER >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
    table = np.full(1 << _SLOT_BITS, -1)
    table[slots] = np.arange(len(keys))
    representatives = table[table >= 0]
    table[slots[representatives]] = np.arange(len(representatives))
    group_indexes = table[slots]
    if len(collisions := np.flatnonzero(keys[representatives][group_indexes] != keys)):
        _, first_indexes, inverse = np.unique(keys[collisions], return_index=True, return_inverse=True)
        group_indexes[collisions] = len(representatives) + inverse
        representatives = np.append(representatives, collisions[first_indexes])
    return representatives, group_indexes
