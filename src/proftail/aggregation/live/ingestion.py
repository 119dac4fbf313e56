"""Adds one batch to the counters of its device and to the window of its physical device."""

from collections.abc import Iterator

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.counters import sum_counters
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.names import OTHER, NamedOps, sanitize_label
from proftail.aggregation.core.sketch import LATENCY_SKETCH
from proftail.aggregation.live.device import OVERFLOW_COLLECTIVE, DeviceState
from proftail.aggregation.live.peers import record_stragglers
from proftail.aggregation.live.physical_device import DeviceIdentity, PhysicalDevice
from proftail.aggregation.live.series_registry import SeriesRegistry
from proftail.aggregation.live.window import UNDATED
from proftail.common.arrays import find_run_starts, sum_by_group
from proftail.parsers.batch import END_OF_TIME, Batch, ExecutionKind, Ints, Keys, LateCounters

CLOCK_TOLERANCE_SECONDS = 60
_MAX_SLOTS_PER_BATCH = 64  # Each slot takes milliseconds to ingest. Older slots are merged into one.


class BatchIngestor:
    """Ingests one batch. It sums by op first, so most steps scale with the number of ops, not of rows."""

    def __init__(
        self,
        registry: SeriesRegistry,
        device: DeviceState,
        origin: RunOrigin,
        batch: Batch,
        named_ops: NamedOps,
        now: float,
    ) -> None:
        self._registry = registry
        self._device = device
        self._origin = origin
        self._batch = batch
        self._named_ops = named_ops
        self._now = now
        self._op_count = len(named_ops.ops)
        self._is_kernel = named_ops.kinds == int(ExecutionKind.KERNEL)
        self.kinds = named_ops.kinds[named_ops.index]
        self.latest_ns = int((now + CLOCK_TOLERANCE_SECONDS) * 1e9)
        self._future_count = int(np.count_nonzero(batch.start_ns + batch.duration_ns > self.latest_ns))
        self._ends = get_end_times(batch, now)
        self._kernel_rows = self.kinds == int(ExecutionKind.KERNEL)
        self._window_rows = np.flatnonzero(self.kinds <= int(ExecutionKind.COLLECTIVE))
        self._window_row_ends = self._ends[self._window_rows]

    def ingest_batch(self) -> None:
        """Add the batch to the cumulative counters and to the window slots, and update the run's metadata."""
        batch, ends = self._batch, self._window_row_ends
        first_ns = int(ends.min(initial=END_OF_TIME, where=ends > 0))
        physical_device = self._get_or_create_physical_device(
            int(self._ends.min(initial=END_OF_TIME, where=self._ends > 0))
        )
        window = physical_device.window
        self._device.update_run_metadata(physical_device, self._origin, batch, int(ends.max(initial=0)))
        if first_ns < physical_device.first_ns:
            physical_device.first_ns, physical_device.last_ns = first_ns, max(physical_device.last_ns, first_ns)
        self._update_counters()
        for slot_index, rows in self._split_by_slot():
            kernels = rows[self._kernel_rows[rows]]
            op = self._named_ops.index[kernels]
            window.record_arrival(slot_index, self._now)
            self._add_executions(physical_device, slot_index, kernels, op)
            if batch.counters and len(op) and window.contains_slot(slot_index):
                sums = sum_counters(batch, kernels, self._series_indices[op], len(self._series))
                window.get_writable_slot(slot_index).counters.add_table({"key": self._series} | sums)
            physical_device.invalidate_caches()
            physical_device.last_ns = int(self._ends[rows].max(initial=physical_device.last_ns))
        window.last_arrival_time = self._now

    def _get_or_create_physical_device(self, first_ns: int) -> PhysicalDevice:
        """Return the batch's physical device. A new one succeeds a matching device that ended before `first_ns`."""
        device, identity = self._device, DeviceIdentity.from_batch(self._origin, self._batch)
        if physical_device := device.find_by_identity(identity, self._origin.run_id):
            return physical_device
        ended = [
            physical_device
            for physical_device in device.physical_devices
            if physical_device.last_ns < first_ns < END_OF_TIME
            and (physical_device.identity.namespace, physical_device.identity.chip)
            == (identity.namespace, identity.chip)
        ]
        if predecessor := max(ended, key=lambda physical_device: physical_device.last_ns, default=None):
            record_stragglers(predecessor, END_OF_TIME, self._registry.devices.values())
        return device.add_physical_device(identity, predecessor)

    def _find_series(self) -> Keys:
        """Return each op's series key. Also index the series from 0, which makes grouping rows cheap."""
        named_ops = self._named_ops
        series = self._device.kernels.get_series_keys(named_ops.keys, named_ops.names, self._is_kernel)
        self._series, self._series_indices = np.unique(series, return_inverse=True)
        return series

    def _update_counters(self) -> None:
        """Add the batch's calls, time and bytes to the cumulative device, collective and kernel counters."""
        batch, named_ops = self._batch, self._named_ops
        calls = np.bincount(named_ops.index, minlength=self._op_count)
        time, inputs, outputs = (
            sum_by_group(named_ops.index, column, self._op_count)
            for column in (batch.duration_ns, batch.bytes_in, batch.bytes_out)
        )
        self._device.totals.add_calls(named_ops, calls, time)
        self._registry.shortened_calls += int(calls[named_ops.is_truncated].sum())
        self._registry.future_timestamps += self._future_count
        self._count_collectives(np.column_stack([calls, time, inputs]))
        if self._is_kernel.any():
            max_ns = np.zeros(self._op_count, np.int64)
            np.maximum.at(max_ns, named_ops.index, batch.duration_ns)
            sums = {"calls": calls, "time": time, "max": max_ns, "input": inputs, "output": outputs}
            self._count_kernels(sums | {"cost": time.astype(np.float64)})

    def _count_kernels(self, sums: GroupedSums) -> None:
        """Admit new kernels within the series budget, then add the per-op `sums` to their series or to an overflow
        series. Also update the latency histograms by op type.
        """
        registry, named_ops, kernels = self._registry, self._named_ops, self._device.kernels
        new_ops = np.flatnonzero(self._is_kernel & ~kernels.has_series(named_ops.keys))
        if len(new_ops):
            new_kernels = {"key": named_ops.keys, "calls": sums["calls"], "cost": sums["cost"]}
            new_names = map(named_ops.names.__getitem__, new_ops.tolist())
            names = dict(zip(named_ops.keys[new_ops].tolist(), new_names, strict=True))
            capacity = registry.get_kernel_capacity(self._device, self._now)
            kernels.admit_kernels(
                groupby.sum_by_key(groupby.select_rows(new_kernels, new_ops)), names, capacity, self._now
            )
        series = self._find_series()
        if overflow_calls := int(sums["calls"][series != named_ops.keys].sum()):
            registry.overflow_calls += overflow_calls
            registry.record_overflow()
        by_op = sums | {"key": series, "seen": np.full(self._op_count, float(self._now))}
        kernels.add_sums(groupby.sum_by_key(groupby.select_rows(by_op, self._is_kernel)))
        kernels.record_ops(series, named_ops, self._is_kernel)

        rows = self._kernel_rows
        self._device.last_kernel_ns = int(self._ends[rows].max(initial=self._device.last_kernel_ns))
        if registry.histograms.add_durations(
            self._device.workload,
            [name.op_type for name in named_ops.names],
            named_ops.index[rows],
            self._batch.duration_ns[rows],
            sums["time"] * self._is_kernel,
            registry.budget.get_op_type_capacity(registry.get_usage()),
            self._now,
        ):
            registry.record_overflow()

    def _count_collectives(self, sums: Ints) -> None:
        """Add `sums` (calls, nanoseconds and bytes by op) to the collective series, costliest first. Ops over the
        series budget go to an overflow series.
        """
        registry, device = self._registry, self._device
        capacity = None
        ops = np.flatnonzero(self._named_ops.kinds == int(ExecutionKind.COLLECTIVE))
        has_overflowed = False
        for op in ops[np.argsort(-sums[ops, 1], kind="stable")].tolist():
            labels = key = self._named_ops.names[op].kernel, sanitize_label(self._named_ops.ops[op].group)
            if not device.can_admit_group(key[1]):
                key = key[0], OTHER
            is_new = key not in device.collectives.rows
            if is_new and capacity is None:
                capacity = registry.budget.get_collective_capacity(registry.get_usage())
            candidates = [(key, bool(capacity)), (OVERFLOW_COLLECTIVE, True)]
            has_overflowed |= device.collectives.add_sums(candidates, sums[op].tolist(), self._now) != labels
            if capacity and is_new:
                capacity -= 1
        if has_overflowed:
            registry.record_overflow()

    def _split_by_slot(self) -> Iterator[tuple[int, Ints]]:
        """Yield each slot's index and its kernel and collective rows, oldest first."""
        rows = self._window_rows
        if not len(rows):
            return
        slots = self._window_row_ends // self._device.window.slot_ns
        if slots.min() == slots.max():
            yield int(slots[0]), rows
            return
        slot_indices = np.unique(slots[find_run_starts(slots)])
        oldest = slot_indices[-_MAX_SLOTS_PER_BATCH:][0]
        slots[(slots < oldest) & (slots != UNDATED)] = oldest
        for slot_index in slot_indices[(slot_indices >= oldest) | (slot_indices == UNDATED)].tolist():
            yield slot_index, rows[slots == slot_index]

    def _add_executions(self, physical_device: PhysicalDevice, slot_index: int, rows: Ints, op: Ints) -> None:
        """Add the kernels at `rows` to slot `slot_index`, first advancing the window if the slot is new. If the slot
        has left the window, add them to the late cells.
        """
        device, named_ops, run_id = self._device, self._named_ops, self._origin.run_id
        if slot_index > physical_device.window.newest_slot:
            record_stragglers(physical_device, slot_index, self._registry.devices.values())
            device.advance_window(physical_device, slot_index)
        if not len(rows):
            return
        if not physical_device.window.contains_slot(slot_index):
            device.get_late_cells(physical_device, slot_index, run_id).add_rows(self._batch, named_ops, rows)
            return
        slot = physical_device.window.get_writable_slot(slot_index)
        slot.run_id = run_id
        signature, cells = slot.cells.add_rows(self._batch, named_ops, rows)
        self._registry.signature_cache.add_signatures(self._batch, named_ops, rows, signature, cells)
        durations, series_indices = self._batch.duration_ns[rows], self._series_indices[op]
        latency_cells = LATENCY_SKETCH.renumber_groups(
            LATENCY_SKETCH.build_cells(series_indices, durations), self._series
        )
        slot.latencies.add_table({"key": latency_cells["key"], "calls": latency_cells["calls"]})
        sums = groupby.sum_calls(self._series, series_indices, durations, durations)
        slot.kernels.add_table(groupby.select_rows(sums, sums["calls"] > 0))


def add_late_counters(
    device: DeviceState, physical_device: PhysicalDevice, late_counters: LateCounters, named_ops: NamedOps, now: float
) -> None:
    """Add hardware counters that arrived late to their executions, if those are still in the window."""
    is_kernel, window = named_ops.kinds == int(ExecutionKind.KERNEL), physical_device.window
    keys = device.kernels.get_series_keys(named_ops.keys, named_ops.names, is_kernel)
    series, series_indices = np.unique(keys, return_inverse=True)
    kernels = np.flatnonzero(is_kernel[named_ops.index])
    slots = get_end_times(late_counters, now)[kernels] // window.slot_ns
    for slot_index in np.unique(slots).tolist():
        if slot_index <= window.newest_slot and window.contains_slot(slot_index):
            rows = kernels[slots == slot_index]
            sums = sum_counters(late_counters, rows, series_indices[named_ops.index[rows]], len(series))
            window.get_writable_slot(slot_index).counters.add_table({"key": series} | sums)
            physical_device.invalidate_caches()


def get_end_times(batch: Batch | LateCounters, now: float) -> Ints:
    """Return each execution's end time, or `UNDATED` if it has no timestamp or is in the future.

    Floor division preserves `UNDATED`, so it is also the slot index of those executions.
    """
    ends = batch.start_ns + batch.duration_ns
    has_timestamp = (batch.start_ns > 0) & (ends > 0) & (ends <= int((now + CLOCK_TOLERANCE_SECONDS) * 1e9))
    return ends if has_timestamp.all() else np.where(has_timestamp, ends, UNDATED)
