"""Totals of host API calls, and a lookup of the call that was running at a given time."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core.label_index import LabelIndex
from proftail.aggregation.core.names import OTHER, sanitize_label
from proftail.parsers.batch import END_OF_TIME, Ints
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.host_calls import ApiKey, CallIntervals

MAX_APIS = 10_000
UNRECORDED, NO_CALL = 0, 1  # The results of `RecentCalls.find_running_apis` other than an API's index.
_OUTERMOST = "acl"  # The level that the program itself calls.


class HostCallRow(NamedTuple):
    level: str
    api: str
    calls: int
    time_ns: int


class HostCallTotals:
    """Call counts and time by API. APIs beyond `MAX_APIS` are summed as `OTHER`."""

    def __init__(self) -> None:
        self._calls: Counter[ApiKey] = Counter()
        self._time_ns: Counter[ApiKey] = Counter()

    def add_sums(self, sums: Mapping[ApiKey, tuple[int, int]]) -> None:
        """Add `sums`, (calls, nanoseconds) by API. New APIs beyond `MAX_APIS` count as their level's `OTHER`."""
        for (level, name), (count, time_ns) in sums.items():
            api = level, sanitize_label(name)
            if api not in self._calls and len(self._calls) >= MAX_APIS:
                api = level, OTHER
            self._calls[api] += count
            self._time_ns[api] += time_ns

    def merge_partial(self, other: HostCallTotals) -> None:
        self.add_sums({api: (calls, other._time_ns[api]) for api, calls in other._calls.items()})

    def build_rows(self) -> list[HostCallRow]:
        rows = (HostCallRow(*api, calls, self._time_ns[api]) for api, calls in self._calls.items())
        return sorted(rows, key=lambda row: (-row.time_ns, row))


class _CallTable(ColumnTable):
    start = IntColumn()
    end = IntColumn()
    api = IntColumn()


class RecentCalls:
    """The most recent top-level calls of one run's program, on any of its threads."""

    def __init__(self, names: LabelIndex[str | None]) -> None:
        self._names = names
        names.intern_label(None), names.intern_label("")
        self._api_indexes: dict[ApiKey, int] = {}
        self._chunks: list[_CallTable] = []  # Each is sorted by start, and none is empty.
        self._covered_from_ns = self._covered_until_ns = 0

    def __len__(self) -> int:
        return sum(map(len, self._chunks))

    def add_calls(self, calls: CallIntervals) -> None:
        """Buffer the outermost of `calls`, and extend the covered time range."""
        api_indexes = [self._api_indexes[a] if a in self._api_indexes else self._register_api(a) for a in calls.apis]
        api = np.array(api_indexes, np.int64)[calls.api]
        if len(rows := np.flatnonzero(api)):
            start, end = calls.start_ns[rows], calls.end_ns[rows]
            self._chunks.append(_sort_by_start(_CallTable.from_columns(len(rows), start=start, end=end, api=api[rows])))
            self._covered_until_ns = int(end.max(initial=self._covered_until_ns))

    def find_running_apis(self, times_ns: Ints) -> Ints:
        """Return the API index at each of `times_ns`: of the last call to start if it is running, else of the last to
        end.
        """
        is_covered = (times_ns >= self._covered_from_ns) & (times_ns <= self._covered_until_ns)
        api = np.where(is_covered & bool(self._chunks), NO_CALL, UNRECORDED)
        first, last = times_ns.min(initial=END_OF_TIME), times_ns.max(initial=0)
        overlapping = [chunk for chunk in self._chunks if chunk.start[0] <= last and chunk.end.max() >= first]
        if len(calls := _sort_by_start(_CallTable.concatenate_tables(overlapping))):
            max_end_ns = np.maximum.accumulate(calls.end)
            latest = np.searchsorted(calls.start, times_ns, "right") - 1
            rows = np.flatnonzero(is_covered & (latest >= 0) & (max_end_ns[latest] >= times_ns))
            call_index = latest[rows]
            has_ended = calls.end[call_index] < times_ns[rows]
            call_index[has_ended] = np.searchsorted(max_end_ns, max_end_ns[call_index[has_ended]])
            api[rows] = calls.api[call_index]
        return api

    def retain_latest(self, count: int) -> None:
        """Discard the oldest calls until `count` remain, and shrink the covered time range."""
        while (excess := len(self) - count) > 0:
            remainder = self._chunks[0][excess:]
            self._chunks[:1] = [remainder] if len(remainder) else []
            self._covered_from_ns = min(int(chunk.start[0]) for chunk in self._chunks)

    def _register_api(self, api: ApiKey) -> int:
        """Cache and return the name index of `api`: `UNRECORDED` if it is not outermost or exceeds `MAX_APIS`."""
        level, name = api
        api_index = self._names.intern_label(sanitize_label(name)) if level == _OUTERMOST else UNRECORDED
        return self._api_indexes.setdefault(api, api_index if api_index < MAX_APIS else UNRECORDED)


def _sort_by_start(calls: _CallTable) -> _CallTable:
    start = calls.start
    return calls if (start[1:] >= start[:-1]).all() else calls[np.argsort(start, kind="stable")]
