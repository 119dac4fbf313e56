"""The typical latency of each signature: a kernel with its tensors and block count.

*Cells* contain `calls` and `time` for each signature and duration bucket, with the key and `role` of its `kernel`.
Buckets are 9% wide, but a cell's mean is exact. A *profile* aggregates cells to one row for each signature.
"""

import math

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.groupby import GroupedSums, SumAccumulator
from proftail.aggregation.core.names import NamedOps
from proftail.aggregation.core.sketch import DurationSketch
from proftail.common.arrays import get_run_lengths
from proftail.parsers.batch import Batch, Floats, Ints, Keys, Mask

SIGNATURE_SKETCH = DurationSketch(2 ** (1 / 8), 9)
_TRIMMED_SHARE = 0.1
_FAST_END_SHARE = 0.02
MIN_SIGNATURE_CALLS = 3  # The minimum from which the slowest and fastest calls can be trimmed.
CELL_COLUMNS = ("calls", "time", "kernel", "role")


def compute_signature_keys(kernel: Keys, operands: Keys, blocks: Ints) -> Keys:
    """Return a 55-bit hash of each signature, whose lowest bit is set if the tensors are recorded."""
    mixed = (kernel + blocks.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15) ^ operands
    mixed ^= mixed >> 32
    mixed *= np.uint64(0xD6E8FEB86659FD93)
    keys: Keys = (mixed >> (SIGNATURE_SKETCH.bits + 1) << 1) | (operands != 0)
    return keys


def select_top_cells(cells: GroupedSums, limit: int, freshness: Floats | float = 1.0) -> GroupedSums:
    """Return at most `limit` cells: all those of the signatures with the highest priority.

    The priority is time multiplied by `freshness` and by calls, since a signature that never repeats cannot be
    compared. Each kernel's top signature comes first, so that no kernel displaces another entirely.
    """
    if groupby.count_rows(cells) <= limit:
        return cells
    _, starts, signature_index = SIGNATURE_SKETCH.find_groups(cells)
    calls = np.bincount(signature_index, cells["calls"])
    priority = np.bincount(signature_index, cells["time"] * freshness) * calls
    repeated = np.flatnonzero(calls >= MIN_SIGNATURE_CALLS)
    kernel = (cells["kernel"][starts[repeated]] & 0x3FFF).astype(np.int64)  # Collisions are rare.
    kernel_maximum = np.zeros(0x4000)
    np.maximum.at(kernel_maximum, kernel, priority[repeated])
    repeated_priority: Floats = priority[repeated]
    is_kernel_maximum: Mask = repeated_priority == kernel_maximum[kernel]
    top_signatures: Ints = repeated[is_kernel_maximum]
    priority[top_signatures] *= 2.0**64
    # A coarse rank is enough, and 16 bits sort by radix.
    order = np.argsort((np.log2(priority + 1) * -128).astype(np.int16), kind="stable")
    is_selected = np.zeros(len(starts), np.bool_)
    is_selected[order] = np.cumsum(get_run_lengths(starts, len(signature_index))[order]) <= limit
    return groupby.select_rows(cells, np.flatnonzero(is_selected[signature_index]))


class SignatureCells(SumAccumulator):
    """Accumulates cells by batch. Past twice `limit`, those with the lowest priority are dropped."""

    def __init__(self, limit: int = 262_144) -> None:
        super().__init__(*CELL_COLUMNS)
        self._limit = limit

    def add_rows(self, batch: Batch, named: NamedOps, rows: Ints) -> tuple[Keys, GroupedSums]:
        """Add `rows` of `batch`. Return the signature of each, and the added cells."""
        op = named.index[rows]
        signature = compute_signature_keys(named.keys[op], batch.operands_key[rows], batch.blocks[rows])
        cells = SIGNATURE_SKETCH.build_cells(signature, batch.duration_ns[rows], op=op)
        op = cells.pop("op")
        cells |= {"kernel": named.keys[op], "role": named.roles[op]}
        self.add_table(cells)
        if self.row_count > 2 * self._limit:
            self.trim_to_limit()
        return signature, cells

    def trim_to_limit(self) -> None:
        self.replace_total(select_top_cells(self.get_total(), self._limit))


def build_profile(cells: GroupedSums) -> GroupedSums:
    """Return `CELL_COLUMNS` by signature, and three statistics in logarithms of nanoseconds.

    `level` is the mean without the slowest and fastest tenth, which excludes warm-up calls. `spread` is the standard
    deviation with those calls winsorized. `fast` is the second percentile.
    """
    keys, starts, signature_index = SIGNATURE_SKETCH.find_groups(cells)
    weight = cells["calls"].astype(np.float64)
    logs = np.log(np.maximum(cells["time"] / weight, 1))
    calls = np.bincount(signature_index, weight)
    cumulative_calls = np.cumsum(weight)
    before = (cumulative_calls - weight)[starts]
    trimmed = np.where(calls >= MIN_SIGNATURE_CALLS, np.maximum(calls * _TRIMMED_SHARE, 1), 0)
    low, high = before + trimmed, before + calls - trimmed
    last_kept_rank: Floats = np.minimum(cumulative_calls, high[signature_index])
    first_kept_rank: Floats = np.maximum(cumulative_calls - weight, low[signature_index])
    untrimmed_calls: Floats = np.maximum(last_kept_rank - first_kept_rank, 0)
    level = np.bincount(signature_index, untrimmed_calls * logs) / (high - low)

    def get_log_duration_at(rank: Floats) -> Floats:
        passed = np.bincount(signature_index, cumulative_calls < rank[signature_index]).astype(np.int64)
        log_durations: Floats = logs[np.minimum(starts + passed, len(logs) - 1)]
        return log_durations

    deviation = (
        np.clip(logs, get_log_duration_at(low + 0.5)[signature_index], get_log_duration_at(high - 0.5)[signature_index])
        - level[signature_index]
    )
    # Interpolate between the means of adjacent cells, but not across a gap between two shapes.
    middles, fast_rank = cumulative_calls - weight / 2, before + calls * _FAST_END_SHARE
    fast = get_log_duration_at(fast_rank)
    if len(logs):
        interpolated = np.interp(np.maximum(fast_rank, middles[starts]), middles, logs)
        fast = np.where(np.abs(interpolated - fast) < math.log(SIGNATURE_SKETCH.growth), interpolated, fast)
    return {
        "key": keys,
        "calls": calls,
        "time": np.bincount(signature_index, cells["time"]),
        "kernel": cells["kernel"][starts],
        "role": np.maximum.reduceat(cells["role"], starts),
        "level": level,
        "spread": np.sqrt(np.bincount(signature_index, weight * deviation**2) / calls),
        "fast": fast,
    }


LATENCY_COLUMNS = ("level", "spread", "fast")


def align_profiles(profiles: list[GroupedSums], min_calls: float) -> tuple[Keys, Floats, Floats]:
    """Return the signature keys, the calls by profile and signature, and `LATENCY_COLUMNS` indexed likewise.

    The statistics are NaN, and the calls 0, where a profile has fewer than `min_calls`.
    """
    keys = groupby.merge_tables({"key": profile["key"][profile["calls"] >= min_calls]} for profile in profiles)["key"]
    calls = np.zeros((len(profiles), len(keys)))
    latency = np.full((len(LATENCY_COLUMNS), *calls.shape), np.nan)
    for profile_index, profile in enumerate(profiles):
        has_enough_calls = profile["calls"] >= min_calls
        key_indexes = np.searchsorted(keys, profile["key"][has_enough_calls])
        calls[profile_index, key_indexes] = profile["calls"][has_enough_calls]
        latency[:, profile_index, key_indexes] = [profile[column][has_enough_calls] for column in LATENCY_COLUMNS]
    return keys, calls, latency


def build_reference(keys: Keys, latency: Floats, usable: Mask) -> GroupedSums:
    """Return a reference profile of the `usable` signatures. `latency` has a row for each of `LATENCY_COLUMNS`."""
    return {"key": keys[usable]} | dict(zip(LATENCY_COLUMNS, latency[:, usable], strict=True))
