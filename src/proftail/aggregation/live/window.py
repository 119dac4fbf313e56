"""A sliding window of one workload's executions on one device, in slots by the executions' own timestamps."""

import statistics
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from proftail.aggregation.core import groupby
from proftail.aggregation.core.config import AggregatorOptions
from proftail.aggregation.core.groupby import GroupedSums, SumAccumulator
from proftail.aggregation.core.signatures import SignatureCells, select_top_cells
from proftail.aggregation.core.timeline import FinalizedInterval
from proftail.aggregation.live.compact_table import CompactTable
from proftail.parsers.batch import Keys

SLOTS_PER_WINDOW = 5  # Complete slots in a window. The slot that is still filling is additional.
UNDATED = -1  # The slot of executions with no timestamp, or with one in the future.
MIN_RETENTION_SECONDS = 900.0
MAX_CELLS = 32_768  # Of a window or a baseline: about 4,000 busy signatures.
_MAX_GAPS = 5
_TREND_SLOTS = 18


class WindowContents(NamedTuple):
    """The aggregated tables of a slot or a window."""

    kernels: GroupedSums  # calls, time, min and max by kernel series.
    latencies: GroupedSums  # Cells of `LATENCY_SKETCH`.
    counters: GroupedSums
    cells: GroupedSums


def merge_contents(parts: Iterable[WindowContents]) -> WindowContents:
    return WindowContents(*map(groupby.merge_tables, zip(*parts, strict=True)))


class SlotCells(SignatureCells):
    def __init__(self) -> None:
        super().__init__(MAX_CELLS // 2)


class WindowSlot(Struct, eq=False):
    """The executions that ended in one time interval of a window."""

    kernels: SumAccumulator = field(name="kernels", default_factory=partial(SumAccumulator, *groupby.CALL_COLUMNS))
    latencies: SumAccumulator = field(name="latencies", default_factory=partial(SumAccumulator, "calls"))
    counters: SumAccumulator = field(name="counters", default_factory=SumAccumulator)
    cells: SlotCells = field(name="cells", default_factory=SlotCells)
    is_sampled: bool = field(name="learned", default=False)
    run_id: str = field(name="run_id", default="")  # The last run that added to it.

    def get_contents(self) -> WindowContents:
        return WindowContents(
            self.kernels.get_total(), self.latencies.get_total(), self.counters.get_total(), self.cells.get_total()
        )


class SlidingWindow(Struct, dict=True, eq=False):
    """A sliding window. A slot's index is the Unix time at which its executions ended, divided by `slot_ns`."""

    slot_ns: int = field(name="slot_ns", default=0)
    newest_slot: int = field(name="newest", default=UNDATED)
    # When executions last arrived, by the daemon's clock.
    last_arrival_time: float = field(name="arrived", default=0.0)
    undated_since: float = field(name="undated_since", default=0.0)
    gaps: list[float] = field(name="gaps", default_factory=list)
    slots: dict[int, WindowSlot] = field(name="slots", default_factory=dict)
    # Busy and profiled nanoseconds by slot.
    busy: dict[int, tuple[int, int]] = field(name="busy", default_factory=dict)
    # Calls and time in the most recently evicted slots.
    evicted: list[CompactTable] = field(name="departed", default_factory=list)

    def apply_options(self, options: AggregatorOptions) -> SlidingWindow:
        """Return this window ready for use, or an empty one if `options` give its slots another length."""
        slot_ns = int(options.window_seconds * 1e9) // SLOTS_PER_WINDOW
        window = self if slot_ns == self.slot_ns else SlidingWindow(slot_ns, last_arrival_time=self.last_arrival_time)
        window._options = options
        return window

    def __post_init__(self) -> None:
        self._options = AggregatorOptions()
        self._older_contents: WindowContents | None = None  # A cache of all slots but the newest, which changes often.

    @property
    def retention_seconds(self) -> float:
        """How long gauges are retained after the last arrival: long enough to span the gaps between bursts."""
        median_gap = statistics.median_high(self.gaps or [0.0])
        return max(MIN_RETENTION_SECONDS, min(3 * median_gap, self._options.series_expiry_seconds))

    def is_fresh(self, now: float) -> bool:
        return now - self.last_arrival_time <= self.retention_seconds

    def contains_slot(self, slot_index: int) -> bool:
        return slot_index == UNDATED or slot_index >= self.newest_slot - SLOTS_PER_WINDOW

    def inherit_state(self, predecessor: SlidingWindow) -> None:
        """Copy the position, arrival gaps and trend of `predecessor`, whose job has ended."""
        self.newest_slot, self.last_arrival_time, self.gaps = (
            predecessor.newest_slot,
            predecessor.last_arrival_time,
            predecessor.gaps,
        )
        self.evicted = [CompactTable({c: t[c] for c in ("key", "calls", "time")}) for t in predecessor.get_trend()]

    def get_run_ids(self) -> set[str]:
        return {slot.run_id for slot in self.slots.values()}

    def remove_signatures(self, kernels: Keys) -> None:
        """Remove all signature cells of `kernels` from every slot."""
        self._older_contents = None
        for slot in self.slots.values():
            cells = slot.cells.get_total()
            slot.cells.replace_total(groupby.select_rows(cells, ~np.isin(cells["kernel"], kernels)))

    def record_arrival(self, slot_index: int, now: float) -> None:
        """Record an arrival for `slot_index`, and any gap in data time or arrival time. Call before `advance_to`."""
        skipped = (slot_index - self.newest_slot) * self.slot_ns / 1e9 if self.newest_slot != UNDATED else 0.0
        gap = max(skipped, now - self.last_arrival_time if self.last_arrival_time else 0.0)
        if gap > MIN_RETENTION_SECONDS / 3:
            self.gaps = [*self.gaps, gap][-_MAX_GAPS:]
        self.last_arrival_time = now
        # Executions without a timestamp cannot slide out, so they expire together, by the daemon's clock.
        if UNDATED in self.slots and now - self.undated_since > MIN_RETENTION_SECONDS:
            del self.slots[UNDATED]
            self._older_contents = None
        if UNDATED not in self.slots:
            self.undated_since = now

    def advance_to(self, newest: int) -> None:
        """Advance to the slot `newest`. Call `take_unsampled_slots` first for the slots that this evicts."""
        if filling := self.slots.get(self.newest_slot):
            filling.cells.trim_to_limit()
        self.newest_slot = newest
        self._older_contents = None
        self.busy = {slot_index: ns for slot_index, ns in self.busy.items() if self.contains_slot(slot_index)}
        for slot_index in sorted(self.slots):
            if not self.contains_slot(slot_index):
                kernels = self.slots.pop(slot_index).kernels.get_total()
                self.evicted.append(CompactTable({c: kernels[c] for c in ("key", "calls", "time")}))
        del self.evicted[:-_TREND_SLOTS]

    def take_unsampled_slots(self, before: int) -> list[tuple[int, WindowSlot]]:
        """Return the slots with an index below `before` for the baseline, with their indices, each only once."""
        unsampled = []
        for slot_index, slot in sorted(self.slots.items()):
            if UNDATED < slot_index < before and not slot.is_sampled:
                slot.is_sampled = True
                slot.cells.trim_to_limit()
                unsampled.append((slot_index, slot))
        return unsampled

    def get_writable_slot(self, slot_index: int) -> WindowSlot:
        """Return the slot `slot_index` for modification, creating it if needed. It must be within the window."""
        if slot_index != self.newest_slot:
            self._older_contents = None
        if slot_index not in self.slots:
            self.slots[slot_index] = WindowSlot()
        return self.slots[slot_index]

    def get_contents(self) -> WindowContents:
        """Return the merged contents of all slots. The older slots are cached, and limited to `MAX_CELLS` cells."""
        empty_slot = WindowSlot()
        if self._older_contents is None:
            older = [slot for slot_index, slot in sorted(self.slots.items()) if slot_index != self.newest_slot]
            merged = merge_contents(slot.get_contents() for slot in [empty_slot, *older])
            self._older_contents = merged._replace(cells=select_top_cells(merged.cells, MAX_CELLS))
        return merge_contents([self._older_contents, self.slots.get(self.newest_slot, empty_slot).get_contents()])

    def get_trend(self) -> list[GroupedSums]:
        """Return calls and time by kernel for each of the latest non-empty slots, oldest first.

        A slot that has only begun to fill is omitted, because its means vary with the mix of shapes.
        """
        current_tables = [slot.kernels.get_total() for _, slot in sorted(self.slots.items())]
        tables = [
            table
            for table in [evicted_table.columns for evicted_table in self.evicted] + current_tables
            if groupby.count_rows(table)
        ]
        is_last_partial = len(tables) > 1 and tables[-1]["calls"].sum() < tables[-2]["calls"].sum() / 2
        return tables[:-1] if is_last_partial else tables

    def add_time(self, interval: FinalizedInterval) -> None:
        """Add the busy and profiled time of `interval` to the slots that it overlaps."""
        first = max(interval.start_ns // self.slot_ns, self.newest_slot - SLOTS_PER_WINDOW)
        for slot_index in range(first, min(interval.end_ns // self.slot_ns, self.newest_slot) + 1):
            split = interval.compute_breakdown(slot_index * self.slot_ns, (slot_index + 1) * self.slot_ns)
            busy, profiled = self.busy.get(slot_index, (0, 0))
            profiled_now = split.profiled_ns
            sums = busy + profiled_now - split.idle_ns, profiled + profiled_now
            self.busy = self.busy | {slot_index: sums}

    def get_busy_ns(self) -> tuple[int, int]:
        """Return the window's busy and profiled time in nanoseconds."""
        return sum(ns[0] for ns in self.busy.values()), sum(ns[1] for ns in self.busy.values())
