"""Aggregates the host's API calls, and resolves their names from the run's dictionaries."""

import re
from itertools import compress
from typing import ClassVar, NamedTuple

import numpy as np

from proftail.common.arrays import factorize_keys
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Ints
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.host_calls import API_LEVEL_NAMES, UNNAMED, ApiKey, CallIntervals, HostCalls
from proftail.parsers.msprof.framing import Records
from proftail.parsers.msprof.host.dictionaries import NameDictionaries
from proftail.parsers.msprof.metadata import DeviceClock
from proftail.parsers.state import Stateful

_NAMED_BY_HASH = (6000, 5500)  # The other levels are named by their type.
_MAX_PENDING_TOTALS = 16_384  # Totals beyond this limit lose their names.
_BACKLOG_CALLS = 32_768  # In one read.
_FLUSH_CALL_COUNT = 1_000_000
_MAX_TYPE_BYTES = 1 << 20  # Real dictionaries have 20 kB.
_TYPE_LINE = re.compile(r"^([0-9]{1,10})_([0-9]{1,10}):(.{0,1023})\n", re.MULTILINE)
_MAX_TICKS = 1 << 47  # Days. A longer call has a corrupt end, and adds no duration.


class _CallTotals(ColumnTable):
    level = IntColumn()
    code = IntColumn()  # A type or a hash.
    calls = IntColumn()
    ticks = IntColumn()


class _Chunk(NamedTuple):
    sums: _CallTotals
    group: Ints  # Each call's row in `sums`.
    records: Records
    begin: Ints
    end: Ints


class HostCallAggregator(Stateful):
    """Accumulates API call totals and emits them periodically, because resolving names is the main cost.

    Totals wait for the run's first rows, which show that the run is not counted through another source. A total without
    a name waits until the run has rows and is quiet, and is then emitted as `UNNAMED`.
    """

    SAVED: ClassVar = {"types": "types", "waiting": "pending_totals", "wanted": "is_enabled"}

    def __init__(self, dictionaries: NameDictionaries) -> None:
        self._dictionaries = dictionaries
        self.types = b"\n"  # The raw bytes of the type dictionary.
        self.pending_totals = _CallTotals()
        self.is_enabled = False
        self._names: dict[tuple[int, int], str] | None = None
        self._api_cache: dict[tuple[int, int], ApiKey] = {}  # Each read looks up the same few hundred names.
        self._new_chunks: list[_Chunk] = []
        self._in_backlog = False

    def add_types(self, data: bytes) -> None:
        self.types += data[: _MAX_TYPE_BYTES - len(self.types)]
        self._names, self._api_cache = None, {}

    def add_calls(self, records: Records, begin: Ints, end: Ints) -> None:
        """Add complete calls to the totals. The caller has already paired begin and end events."""
        level, code = records["level"].astype(np.int64), records["type"].astype(np.int64)
        hashed = np.flatnonzero((level == _NAMED_BY_HASH[0]) | (level == _NAMED_BY_HASH[1]))
        code[hashed] = records["item"][hashed]
        ticks = end - begin
        sums, group = _sum_calls(level, code, None, ticks * (ticks < _MAX_TICKS))
        self._in_backlog = len(records) > _BACKLOG_CALLS
        self._new_chunks.append(_Chunk(sums, group, records, begin, end))
        combined = self.pending_totals + sums[np.isin(sums.level, list(API_LEVEL_NAMES))]
        code = np.where(np.arange(len(combined)) < _MAX_PENDING_TOTALS, combined.code, -1)
        self.pending_totals = _sum_calls(combined.level, code, combined.calls, combined.ticks)[0]

    def drain_output(
        self, host_mhz: float, clock: DeviceClock | None, is_quiet: bool, has_ended: bool, output: ParserOutput
    ) -> None:
        """Append the totals that are due, and the new call intervals, to `output`."""
        has_rows = any(len(batch.op) for batch in output.batches)
        self.is_enabled = self.is_enabled or has_rows
        is_due = has_rows and (not self._in_backlog or self.pending_totals.calls.sum() > _FLUSH_CALL_COUNT)
        sums: dict[ApiKey, tuple[int, int]] = {}
        if (self.is_enabled or has_ended) and len(self.pending_totals) and (is_quiet or is_due):
            apis = self._resolve_apis(self.pending_totals)
            # A run without rows may be a stalled copy whose dictionaries will still arrive.
            emits_unnamed = is_quiet and self.is_enabled
            is_emitted = np.array([emits_unnamed or name != UNNAMED for _, name in apis])
            times = np.rint(self.pending_totals.ticks * (1000 / host_mhz)).clip(max=1 << 52).astype(int)
            rows = zip(apis, self.pending_totals.calls.tolist(), times.tolist(), strict=True)
            for api, calls, time_ns in compress(rows, is_emitted):
                previous = sums.get(api, (0, 0))
                sums[api] = previous[0] + calls, previous[1] + time_ns
            self.pending_totals = self.pending_totals[~is_emitted]
        new_chunks, self._new_chunks = self._new_chunks, []
        if sums or new_chunks:
            output.host_calls.append(HostCalls(sums, lambda: self._build_intervals(new_chunks, clock)))

    def _build_intervals(self, chunks: list[_Chunk], clock: DeviceClock | None) -> CallIntervals:
        """Return the calls of known levels in `chunks` with their threads and Unix times, or no calls without a
        `clock`.
        """
        apis: list[ApiKey] = []
        parts = [[np.empty(0, np.int64)] * 4]
        for sums, group, records, begin, end in chunks:
            if clock:
                times = map(clock.host_to_unix_ns, (begin, end))
                columns = [group + len(apis), records["thread"], *times]
                is_known_level = np.isin(sums.level, list(API_LEVEL_NAMES))
                parts.append(columns if is_known_level.all() else [column[is_known_level[group]] for column in columns])
                apis += self._resolve_apis(sums)
        return CallIntervals(apis, *map(np.concatenate, zip(*parts, strict=True)))

    def _resolve_apis(self, sums: _CallTotals) -> list[ApiKey]:
        keys = zip(sums.level.tolist(), sums.code.tolist(), strict=True)
        return [self._api_cache.get(key) or self._resolve_api(key) for key in keys]

    def _resolve_api(self, key: tuple[int, int]) -> ApiKey:
        """Return the level name and API name of `key`, a (level, code) pair. Cache the result only if the name is
        known.
        """
        level, code = key
        if level in _NAMED_BY_HASH:
            has_name = code in self._dictionaries.names
            name = self._dictionaries.get_name(code) if has_name else ""
        else:
            if self._names is None:
                lines = _TYPE_LINE.findall(self.types.decode(errors="replace"))
                self._names = {(int(type_level), int(number)): text.strip() for type_level, number, text in lines}
            name = self._names.get(key, "")
        api = API_LEVEL_NAMES.get(level, ""), name or UNNAMED
        if name:
            self._api_cache[key] = api
        return api


def _sum_calls(level: Ints, code: Ints, calls: Ints | None, ticks: Ints) -> tuple[_CallTotals, Ints]:
    """Return the totals by `level` and `code`, and each input row's index in them."""
    first, group = factorize_keys(code + (level << 48))
    call_sums, tick_sums = (np.bincount(group, weights).clip(max=1 << 62) for weights in (calls, ticks))
    sums = _CallTotals.from_columns(len(first), level=level[first], code=code[first], calls=call_sums, ticks=tick_sums)
    return sums, group
