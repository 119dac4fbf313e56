"""Finds each execution's counters in `TASK_PMU_INFO`, which has one row per value and no index.

The analyser writes one counter for all records of a device, then the next counter in the same order. A record's values
are therefore a fixed stride apart, and only its first row id has to be stored.
"""

import re

import numpy as np

from proftail.common.arrays import group_rows, mark_run_starts
from proftail.parsers.batch import Floats, Ints
from proftail.parsers.database.tables import ReadOnlyDatabase, format_sql_list

_TABLE = "TASK_PMU_INFO"
_MAX_COUNTERS = 128
_CHUNK_SIZE = 1 << 16
_CORE_TIMES = {"aic_total_time": "aicore_time(us)", "aiv_total_time": "aiv_time(us)", "total_time": "aicore_time(us)"}
_NOT_EXPORTED = ("aiv_mac_", "aiv_mte1_")  # A vector core has no such pipes.


class DatabaseCounters:
    def __init__(self, tables: ReadOnlyDatabase, limit: int) -> None:
        """Locates and reads the counter records of up to `limit` executions."""
        # By column: counter index, string id and unit divisor.
        self.names: dict[str, tuple[int, int, float]] = {}
        # The first row id and length of each contiguous range of the first counter.
        self._first_rowids = self._strides = np.zeros(0, np.int64)
        if tables.has_table(_TABLE):
            first = f"(SELECT name FROM {_TABLE} ORDER BY rowid LIMIT 1)"
            self._source = f"{_TABLE} WHERE name = {first} ORDER BY rowid LIMIT {limit}"
        else:
            self._source = ""

    def locate_records(self, tables: ReadOnlyDatabase, tasks: Ints) -> Ints:
        """Return the first row id of each execution's record, or -1. `tasks` are global task ids in start order.

        A graph task has the same id in every replay and its records have no timestamp, so they are matched by order.
        """
        if not self._source:
            return np.full(len(tasks), -1)
        rowid, ids = tables.fetch_integers(("rowid", "globalTaskId"), self._source)
        if len(rowid):
            starts = np.flatnonzero(mark_run_starts(rowid - np.arange(len(rowid))))
            self._first_rowids, self._strides = rowid[starts], np.diff(starts, append=len(rowid))
            self._read_names(tables)
        order = np.argsort(ids, kind="stable")
        rowid, ids = rowid[order], ids[order]
        order = np.argsort(tasks, kind="stable")
        tasks, located = tasks[order], np.full(len(tasks), -1)
        for first in range(0, len(tasks) if len(ids) else 0, _CHUNK_SIZE):  # Chunked to bound memory.
            chunk_tasks = tasks[first : first + _CHUNK_SIZE]
            replay = np.arange(first, first + len(chunk_tasks)) - np.searchsorted(tasks, chunk_tasks)
            record_index = np.searchsorted(ids, chunk_tasks) + replay
            has_record = record_index < np.searchsorted(ids, chunk_tasks, "right")
            located[order[first : first + _CHUNK_SIZE][has_record]] = rowid[record_index[has_record]]
        return located

    def read_values(self, tables: ReadOnlyDatabase, records: Ints) -> dict[str, Floats]:
        """Return the counters of `records` with the column names and units of `op_summary`; NaN where missing."""
        values = np.full((len(records), len(self.names)), np.nan)
        located = np.flatnonzero(records >= 0) if self.names else np.zeros(0, np.int64)
        located = located[np.argsort(records[located])]
        strides = self._strides[np.searchsorted(self._first_rowids, records[located], "right") - 1]
        for stride, group in group_rows(strides):
            cells = ", ".join(
                f"(SELECT CAST(value AS REAL) FROM {_TABLE} WHERE name = {name}"
                f" AND rowid = a.rowid + {counter_index * stride} AND globalTaskId = a.globalTaskId)"
                for counter_index, name, _ in self.names.values()
            )
            condition = f"rowid IN {format_sql_list(records[located[group]])} ORDER BY rowid"
            values[located[group]] = tables.fetch_rows(f"SELECT {cells} FROM {_TABLE} a WHERE {condition}")
        divisors = (divisor for _, _, divisor in self.names.values())
        return {n: v / d for n, v, d in zip(self.names, values.T, divisors, strict=True)}

    def _read_names(self, tables: ReadOnlyDatabase) -> None:
        """Fill `names` from the first task's counter rows: each export column's index, string id and divisor."""
        rows = format_sql_list(self._first_rowids[0] + self._strides[0] * np.arange(_MAX_COUNTERS))
        (ids,) = tables.fetch_integers(["name"], f"{_TABLE} WHERE rowid IN {rows} ORDER BY rowid")
        texts = tables.fetch_strings(ids)
        for counter_index, string_id in enumerate(ids.tolist()):
            if counter_index and string_id == ids[0]:
                break
            if (name := texts[string_id]) and not name.startswith(_NOT_EXPORTED):
                column, divisor = _get_export_column(name)
                self.names.setdefault(column, (counter_index, string_id, divisor))


def _get_export_column(name: str) -> tuple[str, float]:
    """Return the `op_summary` column for counter `name`, and the divisor from nanoseconds or bytes per second."""
    if name.endswith("_time"):
        return _CORE_TIMES.get(name, f"{name}(us)"), 1000
    return (f"{name}(GB/s)", 2**30) if re.search(r"_bw(_[a-z]+)?$", name) else (name, 1)
