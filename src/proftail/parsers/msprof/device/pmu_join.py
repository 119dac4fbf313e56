"""Joins counter records to rows. The device flushes them separately, before or after the task records."""

from typing import NamedTuple

import numpy as np

from proftail.common.arrays import count_leading_true, enumerate_runs, group_rows, mark_run_starts, take_or_default
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Floats, Ints, Mask
from proftail.parsers.columnar.interval_index import KeyTimeIndex
from proftail.parsers.msprof.chips.base import Chip, PmuRecords
from proftail.parsers.msprof.device.executions import JoinedRows
from proftail.parsers.msprof.framing import count_dropped
from proftail.parsers.msprof.host.task_metadata import ON_AI_CPU
from proftail.parsers.state import Stateful

# The maximum reordering of records: in time, or in rows on chips whose records have no timestamp.
_DISORDER_MICROSECONDS = 10_000
_DISORDER_ROWS = 1024


class CounterSums(NamedTuple):
    """The counter sums of each row. The first axis of `elapsed`, `cycles` and `counts` is the core type."""

    primary_core: Ints  # The primary core type, or -1 if the row has no record.
    end: Ints
    elapsed: Floats
    cycles: Floats
    counts: Floats  # Core, counter, row.

    def select_rows(self, rows: Mask) -> CounterSums:
        return self if rows.all() else CounterSums._make(part.compress(rows, axis=-1) for part in self)


class PmuJoin(Stateful):
    SAVED = ("records", "last_tick", "stream_end_ticks")

    def __init__(self, limit: int) -> None:
        self.records = PmuRecords()
        self.last_tick = 0
        self.limit = limit
        self.stream_end_ticks: dict[int, int] = {}  # The latest end of a counter record, by stream.

    def add_records(self, records: PmuRecords) -> None:
        self.records += records
        if len(records):
            self.last_tick = int(records.end[-1])

    def is_lagging(self, rows: JoinedRows, chip: Chip) -> bool:
        """Return whether some of `rows` are later than all buffered records."""
        if chip.counters_have_ticks:
            return bool(self.last_tick < rows.end[-1]) and len(self.records) < self.limit
        return len(self.records) < len(rows)

    def join_rows(
        self, rows: JoinedRows, chip: Chip, mhz: float, is_exhausted: bool, output: ParserOutput
    ) -> tuple[Mask, CounterSums]:
        """Return a mask of the `rows` that will receive no more records, and the sums for those rows only."""
        records = self.records
        has_counters = (rows.role & ON_AI_CPU == 0) & (rows.replay == 0)
        if chip.counters_have_ticks:
            row_indexes = KeyTimeIndex(rows.key, rows.start).find_latest(records.key, records.end)
            row_indexes[records.end > take_or_default(rows.end, row_indexes)] = -1
            is_expired = rows.end < self.last_tick - round(_DISORDER_MICROSECONDS * mhz)
        else:
            row_indexes = _match_by_order(np.where(has_counters, rows.key, -1), records.key)
            is_expired = np.arange(len(rows)) < row_indexes.max(initial=0) - _DISORDER_ROWS
        row_indexes[~np.append(has_counters, False)[row_indexes]] = -1
        task_records = np.flatnonzero((records.part_count > 0) & (row_indexes >= 0))
        missing_counts = np.ones(len(rows), np.int64)
        missing_counts[row_indexes[task_records]] = records.part_count[task_records]
        missing_counts -= np.bincount(row_indexes[task_records], minlength=len(rows))
        is_finalized = ~has_counters | (missing_counts <= 0) | is_expired | is_exhausted

        used = np.append(is_finalized, False)[row_indexes]
        indexes = np.where(used, np.append(np.cumsum(is_finalized) - 1, -1)[row_indexes], -1)
        count = len(used) - count_leading_true(~used[::-1])
        sums = _sum_records(PmuRecords(records.data[:, :count]), indexes[:count], int(is_finalized.sum()), chip, output)
        if chip.starts_early:
            end_ticks = np.zeros(len(rows), np.int64)
            np.maximum.at(end_ticks, row_indexes[used], records.end[used])
            self._exclude_early_start(sums, rows.stream[is_finalized], end_ticks[is_finalized])
        if not chip.counters_have_ticks and used.any():
            skipped = np.flatnonzero(row_indexes[: max(np.flatnonzero(used)[-1] - _DISORDER_ROWS, 0)] < 0)
            output.dropped_records["counters_without_task"] += len(skipped)
            used[skipped] = True
        self.records = records[~used]
        return is_finalized, sums

    def _exclude_early_start(self, sums: CounterSums, streams: Ints, end_ticks: Ints) -> None:
        """Shorten `sums.elapsed` of the primary core to begin where the stream's previous task ends on all cores."""
        recorded = np.flatnonzero(sums.primary_core >= 0)
        for stream, indexes in group_rows(streams[recorded]):
            rows = recorded[indexes]
            latest_ends = np.maximum.accumulate(np.append(self.stream_end_ticks.get(stream, 0), end_ticks[rows]))
            self.stream_end_ticks[stream] = int(latest_ends[-1])
            exclusive_ticks, elapsed = sums.end[rows] - latest_ends[:-1], sums.elapsed[sums.primary_core[rows], rows]
            sums.elapsed[sums.primary_core[rows], rows] = np.where(
                exclusive_ticks > 0, np.minimum(elapsed, exclusive_ticks), elapsed
            )

    def drop_expired(self, before_tick: int, output: ParserOutput) -> None:
        """Drop the records that end before `before_tick`, and the oldest ones beyond twice `limit`."""
        is_expired = self.records.end < before_tick
        count_dropped(is_expired, "counters_without_task", output)
        self.records = self.records[~is_expired]
        if (excess := len(self.records) - 2 * self.limit) > 0:
            output.dropped_records["counters_without_task"] += excess
            self.records = self.records[excess:]


def _match_by_order(row_keys: Ints, record_keys: Ints) -> Ints:
    """Return each record's row index, or -1. The n-th record with a key belongs to the n-th row with that key."""
    row_order = np.argsort(row_keys, kind="stable")
    order = np.argsort(record_keys, kind="stable")
    keys, ordered_rows = record_keys[order], row_keys[row_order]
    rank = enumerate_runs(np.diff(np.flatnonzero(mark_run_starts(keys)), append=len(keys)))
    indexes = np.searchsorted(ordered_rows, keys) + rank
    indexes[indexes >= np.searchsorted(ordered_rows, keys, "right")] = -1
    row_indexes = np.empty_like(order)
    row_indexes[order] = take_or_default(row_order, indexes, -1)
    return row_indexes


def _sum_records(
    records: PmuRecords, row_indexes: Ints, row_count: int, chip: Chip, output: ParserOutput
) -> CounterSums:
    """Return the sums of `records` for `row_count` rows. `row_indexes` has each record's row, or -1."""
    primary_records = np.flatnonzero(records.is_secondary == 0)
    primary_core, end = np.full(row_count + 1, -1), np.zeros(row_count + 1, np.int64)
    primary_core[row_indexes[primary_records]], end[row_indexes[primary_records]] = (
        records.core[primary_records],
        records.end[primary_records],
    )
    overflowed = (records.overflowed == 1) & (row_indexes >= 0)
    count_dropped(overflowed, "impossible_counters", output)
    primary_core[row_indexes[overflowed]] = primary_core[-1] = -1
    # The primary core's block records duplicate its task record.
    is_duplicate = (records.is_secondary == 1) & (records.core == primary_core[row_indexes])
    slot = np.where(
        is_duplicate | (primary_core[row_indexes] < 0), 2 * row_count, records.core * row_count + row_indexes
    )

    def sum_column(values: Ints) -> Floats:
        summed = np.bincount(slot, values.view(np.uint64).astype(np.float64), 2 * row_count + 1)
        return summed[:-1].reshape(2, row_count)

    counts = np.empty((2, chip.counter_count, row_count))
    for counter in range(chip.counter_count):
        counts[:, counter] = sum_column(records.counts[counter])
    elapsed = sum_column(records.elapsed) if chip.counters_have_core_time else np.zeros((2, row_count))
    return CounterSums(primary_core[:-1], end[:-1], elapsed, sum_column(records.cycles), counts)
