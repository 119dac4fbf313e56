"""Idle gaps, grouped by the tasks on either side, with the host call that was running."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.groupby import GroupedSums, SumAccumulator
from proftail.aggregation.core.label_index import LabelIndex
from proftail.aggregation.core.names import KernelName
from proftail.aggregation.core.timeline import FinalizedInterval
from proftail.aggregation.offline.host_calls import MAX_APIS, UNRECORDED, RecentCalls
from proftail.common.arrays import mark_run_starts
from proftail.parsers.batch import Ints
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.host_calls import CallIntervals

# Gaps and host calls are buffered, since either may be read well before the other.
_MAX_BUFFERED_GAPS, _MAX_BUFFERED_CALLS = 65_536, 196_608
_MAX_GROUPS = 65_536
_BITS = 20  # The key bits for each of two name indexes and an API index.
_MASK = (1 << _BITS) - 1
_SYNCHRONIZING_API = re.compile(r"Synchronize|^aclrtMemcpy(2d)?$")


class GapRow(NamedTuple):
    """The totals of the idle gaps between one pair of kernels."""

    previous: KernelName
    following: KernelName
    gaps: int
    idle_ns: int
    host_ns: int
    queued_ns: int
    host_call: str | None  # The call that ran for most of that time. Empty if none ran; None if unknown.


class SynchronizationStalls(NamedTuple):
    """Host-bound gaps that began while the host was synchronizing with the device."""

    gaps: int
    host_ns: int


class _GapTable(ColumnTable):
    pair = IntColumn()
    idle = IntColumn()
    host = IntColumn()
    queued = IntColumn()
    began = IntColumn()  # `began` and `middle` use the host's clock if the gap is host-bound.
    middle = IntColumn()


class GapSummary:
    """Sums idle gaps by adjacent kernels and host call, for one run at a time."""

    def __init__(self) -> None:
        self.stalls = SynchronizationStalls(0, 0)
        self._apis: LabelIndex[str | None] = LabelIndex()
        self._calls = RecentCalls(self._apis)
        self._buffered_gaps = _GapTable()
        # By device: the latest end time, and that task's name index.
        self._last_ends: dict[int, tuple[int, int]] = {}
        self._sums = SumAccumulator("calls", "idle", "host", "queued")

    def add_calls(self, calls: CallIntervals) -> None:
        """Buffer `calls`. If the buffer is full, attribute the pending gaps and then discard the oldest calls."""
        self._calls.add_calls(calls)
        if len(self._calls) > 2 * _MAX_BUFFERED_CALLS:
            self._attribute_gaps()
            self._calls.retain_latest(_MAX_BUFFERED_CALLS)

    def add_interval(self, device: int, interval: FinalizedInterval, name_index: Ints) -> None:
        """Add the gaps of `interval`. `name_index` has the index of each row's name."""
        rows, gaps = interval.rows, interval.gaps
        if not len(rows):
            return
        end_ns, previous_name = self._last_ends.get(device, (0, 0))
        max_end_ns = np.maximum.accumulate(np.append(end_ns, rows.end))
        row_names = np.append(previous_name, np.minimum(name_index, _MASK))
        max_end_index = np.maximum.accumulate(np.arange(len(max_end_ns)) * mark_run_starts(max_end_ns))
        self._last_ends[device] = int(max_end_ns[-1]), int(row_names[max_end_index[-1]])
        following = np.minimum(gaps.next_row, len(rows) - 1)
        previous = row_names[max_end_index[following]]
        host, launch = gaps.launched_ns - gaps.start_ns, rows.launch[following]
        self._buffered_gaps += _GapTable.from_columns(
            len(host),
            pair=previous << _BITS | row_names[following + 1],
            idle=gaps.end_ns - gaps.start_ns,
            host=host,
            queued=gaps.queued[1] - gaps.launched_ns,
            began=launch - host,
            middle=np.where(host > 0, launch - host // 2, (gaps.start_ns + gaps.end_ns) // 2),
        )
        if len(self._buffered_gaps) > _MAX_BUFFERED_GAPS:
            self._attribute_gaps()

    def finish_run(self) -> None:
        self._attribute_gaps()
        self._calls, self._last_ends = RecentCalls(self._apis), {}

    def merge_partial(self, other: GapSummary, name_mapping: Ints) -> None:
        """Add `other`, whose name `n` has the index `name_mapping[n]` here."""
        sums, name_mapping = other._sums.get_total(), np.minimum(name_mapping, _MASK)
        key, api = sums["key"].astype(np.int64), self._apis.merge_labels(other._apis)
        pair = name_mapping[key >> 2 * _BITS] << _BITS | name_mapping[key >> _BITS & _MASK]
        key = pair << _BITS | np.where(api < MAX_APIS, api, UNRECORDED)[key & _MASK]
        self._add_sums(sums | {"key": key.astype(np.uint64)}, other.stalls)

    def build_rows(self, names: Sequence[KernelName], top: int) -> list[GapRow]:
        """Return the `top` groups by descending idle time. `names` is indexed by name index."""
        by_call, apis = self._sums.get_total(), self._apis.labels
        pairs = groupby.sum_by_key(by_call | {"key": by_call["key"] >> _BITS})
        rows = []
        for row in np.argsort(-pairs["idle"], kind="stable")[:top].tolist():
            pair = int(pairs["key"][row])
            pair_sums = groupby.select_rows(by_call, by_call["key"] >> _BITS == pair)
            api = int(pair_sums["key"][pair_sums["idle"].argmax()]) & _MASK
            sums = (int(pairs[column][row]) for column in ("calls", "idle", "host", "queued"))
            rows.append(GapRow._make((names[pair >> _BITS], names[pair & _MASK], *sums, apis[api])))
        return rows

    def _attribute_gaps(self) -> None:
        """Attribute the buffered gaps to host calls, and add them to the sums."""
        gaps, self._buffered_gaps = self._buffered_gaps, _GapTable()
        if not len(gaps):
            return
        waits = np.flatnonzero(gaps.host > 0)
        running = self._calls.find_running_apis(np.append(gaps.middle, gaps.began[waits]))
        key = (gaps.pair << _BITS | running[: len(gaps)]).astype(np.uint64)
        is_synchronizing = np.array([bool(_SYNCHRONIZING_API.search(api or "")) for api in self._apis.labels])
        stalled = gaps.host[waits[is_synchronizing[running[len(gaps) :]]]]
        sums = {"idle": gaps.idle, "host": gaps.host, "queued": gaps.queued}
        self._add_sums(
            {"key": key, "calls": np.ones_like(gaps.idle), **sums},
            SynchronizationStalls(len(stalled), int(stalled.sum())),
        )

    def _add_sums(self, rows: GroupedSums, stalls: SynchronizationStalls) -> None:
        """Add `rows` and `stalls` to the totals. Beyond twice `_MAX_GROUPS` groups, keep only the costliest."""
        self.stalls = SynchronizationStalls(self.stalls.gaps + stalls.gaps, self.stalls.host_ns + stalls.host_ns)
        self._sums.add_table(groupby.sum_by_key(rows))
        if self._sums.row_count > 2 * _MAX_GROUPS:
            total = self._sums.get_total()
            costliest = np.sort(np.argsort(-total["idle"])[:_MAX_GROUPS])
            self._sums.replace_total(groupby.select_rows(total, costliest))
