"""A snapshot of one `device` label: its summary, and the details that the API serves on request."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.device_totals import DeviceTimeTotals
from proftail.aggregation.core.regression import DEVICE_KEY
from proftail.aggregation.live.device import DeviceState
from proftail.aggregation.live.history import WindowRecord
from proftail.aggregation.live.peers import build_peer_comparisons
from proftail.aggregation.live.physical_device import BASELINE, PEERS, REFERENCE, PhysicalDevice
from proftail.aggregation.live.series_registry import DeviceLabels, SeriesRegistry
from proftail.aggregation.live.signature_cache import SignatureDescription
from proftail.aggregation.live.snapshot.kernel_table import KernelTable, replace_nan_with_none, round_significant
from proftail.aggregation.live.snapshot.model import (
    CollectiveDetail,
    CounterDetail,
    DeviceDetail,
    DrillDown,
    KernelDetail,
    SignatureDetail,
    Verdict,
    WindowDetail,
)
from proftail.aggregation.live.snapshot.physical_device_snapshot import PhysicalDeviceSnapshot, get_max_ratio_columns
from proftail.aggregation.live.window import SLOTS_PER_WINDOW
from proftail.aggregation.live.window_statistics import BaselineComparison
from proftail.parsers.batch import ExecutionKind

_MAX_SIGNATURES = 50
_WHOLE_KEYS = np.array([DEVICE_KEY], np.uint64)


def _round_ratio(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else round(value, 6)


def _compute_share(part: int, total: int) -> float | None:
    return _round_ratio(part / total) if total else None


class DeviceSnapshot:
    """The snapshot of one `device` label. If several physical devices share it, each ratio is their maximum."""

    def __init__(
        self,
        device: DeviceState,
        physical_devices: list[PhysicalDeviceSnapshot],
        table: KernelTable,
        descriptions: dict[int, SignatureDescription],
    ) -> None:
        """Snapshot `device`, with the window statistics of `physical_devices`."""
        self.identity = (device.workload, device.device)
        self.physical_devices = physical_devices
        self.table = table
        self.totals = totals = DeviceTimeTotals(device.totals.save_state())
        self.collectives = [
            CollectiveDetail(
                *self.identity, op, group, device.group_names.get(group), calls, time_ns / 1e9, size or None
            )
            for (op, group), ((calls, time_ns, size), _) in sorted(device.collectives.rows.items())
        ]
        self.group_names = {g: n for g, n in device.group_names.items() if g in device.get_groups()}
        self._descriptions = descriptions
        self._history = device.newest_device.history
        slow, drift, straggling = (
            get_max_ratio_columns(physical_devices, against, _WHOLE_KEYS)[:, 0].tolist()
            for against in (BASELINE, REFERENCE, PEERS)
        )
        busy = (sum(physical_device.busy_ns[part] for physical_device in physical_devices) for part in (0, 1))
        covered = sum(physical_device.comparisons[BASELINE].covered_ns for physical_device in physical_devices)
        kernels, steps, split = (
            totals.get_total(ExecutionKind.KERNEL),
            totals.get_total(ExecutionKind.STEP),
            totals.split,
        )
        self._summary = DeviceDetail(
            *self.identity,
            run=dict(device.newest_device.metadata.labels),
            calls=kernels.calls,
            kernel_seconds=kernels.time_ns / 1e9,
            compute_seconds=split.compute_ns / 1e9,
            communication_seconds=split.communication_ns / 1e9,
            idle_seconds=split.idle_ns / 1e9,
            steps=steps.calls,
            step_seconds=steps.time_ns / 1e9,
            last_kernel_timestamp=device.last_kernel_ns / 1e9 or None,
            busy_ratio=_compute_share(*busy),
            slowdown_ratio=_round_ratio(slow[0]),
            slow_windows=int(_round_ratio(slow[1]) or 0),
            baseline_coverage_ratio=_compute_share(covered, sum(c.statistics.compute_ns for c in physical_devices)),
            straggler_ratio=_round_ratio(straggling[0]),
            straggler_windows=int(_round_ratio(straggling[1]) or 0),
            waiting_seconds=totals.waiting_ns / 1e9,
            drift_ratio=_round_ratio(drift[0]),
            drift_windows=int(_round_ratio(drift[1]) or 0),
            frequency_hertz=min(
                (round(physical_device.hertz) for physical_device in physical_devices if physical_device.hertz),
                default=None,
            ),
            variant=device.newest_device.identity.variant or None,
            idle_cause_seconds={cause: ns / 1e9 for cause, ns in split.idle_causes.items()},
            inferred_steps=totals.inferred_steps,
        )

    def get_summary(self) -> DeviceDetail:
        return self._summary

    def list_kernels(self) -> list[KernelDetail]:
        return self.table.details

    def list_verdicts(self) -> list[Verdict]:
        return [verdict for physical_device in self.physical_devices for verdict in physical_device.verdicts]

    def get_history(self, key: int = DEVICE_KEY) -> list[WindowDetail]:
        """Return the windows of `key`, oldest first. The current window is last, and replaces any that it overlaps."""
        records = self._history
        if physical_device := self._find_slowest_device(key):
            slowdowns = physical_device.slowdowns[BASELINE] | physical_device.slowdowns[REFERENCE]
            current_record = WindowRecord.from_comparisons(
                *physical_device.position,
                physical_device.comparisons[BASELINE],
                physical_device.comparisons[REFERENCE],
                slowdowns,
            )
            records = [
                *(record for record in physical_device.history if current_record.slot - record.slot > SLOTS_PER_WINDOW),
                current_record,
            ]
        return [
            WindowDetail(record.end_ns / 1e9, *replace_nan_with_none(round_significant(values.astype(np.float64))))
            for record in records
            for values in record.values[record.keys == key]
            if record.end_ns
        ]

    def _find_slowest_device(self, key: int) -> PhysicalDeviceSnapshot | None:
        return max(
            self.physical_devices, key=lambda physical_device: physical_device.get_slowdown_ratio(key), default=None
        )

    def get_kernel_drill_down(self, kernel_id: str) -> DrillDown | None:
        """Return the signatures, counters and history of `kernel_id`, or None if it has no series."""
        table = self.table
        row = next((row for row, detail in enumerate(table.details) if detail.id == kernel_id), None)
        if row is None:
            return None
        key = table.keys[row]
        physical_device = self._find_slowest_device(int(key))
        profile = (physical_device.statistics if physical_device else table.statistics).profile
        kernel_rows = np.flatnonzero(profile["kernel"] == key)
        costliest = kernel_rows[np.argsort(-profile["time"][kernel_rows])][:_MAX_SIGNATURES]
        return DrillDown(
            kernel=table.details[row],
            raw_names=table.raw_names.get(int(key), []),
            signature_count=len(kernel_rows),
            signatures=[
                self._build_signature_detail(physical_device, profile_row)
                for profile_row in costliest.tolist()
                if physical_device
            ],
            counters=[
                CounterDetail(*counter_key, float(values[row]))
                for counter_key, values in table.counter_values.items()
                if not math.isnan(values[row])
            ],
            bound_saturated=table.bounds[row].saturated,
            history=self.get_history(int(key)),
        )

    def _build_signature_detail(self, physical_device: PhysicalDeviceSnapshot, profile_row: int) -> SignatureDetail:
        """Return the operands, totals, expected latencies and ratios of the signature at `profile_row`."""
        profile = physical_device.statistics.profile
        entry = self._descriptions.get(int(profile["key"][profile_row]))

        def get_latency_and_ratio(comparison: BaselineComparison) -> tuple[float | None, float | None]:
            """Return the expected seconds per call and the measured ratio to it, each None if unknown."""
            level = groupby.lookup_values(
                comparison.aliased_expected, "level", profile["key"][profile_row : profile_row + 1]
            )
            profile_comparison = comparison.profile_comparison
            ratios = profile_comparison.ratio[
                (profile_comparison.rows == profile_row) & profile_comparison.is_conclusive
            ].tolist()
            return replace_nan_with_none(np.exp(level) / 1e9)[0], _round_ratio(next(iter(ratios), None))

        baseline, reference = (
            get_latency_and_ratio(physical_device.comparisons[BASELINE]),
            get_latency_and_ratio(physical_device.comparisons[REFERENCE]),
        )
        return SignatureDetail(
            signature=entry.label if entry else None,
            inputs=entry.inputs.splitlines() if entry else [],
            outputs=entry.outputs.splitlines() if entry else [],
            blocks=(entry.blocks or None) if entry else None,
            calls=int(profile["calls"][profile_row]),
            seconds=int(profile["time"][profile_row]) / 1e9,
            typical_seconds=math.exp(profile["level"][profile_row]) / 1e9,
            baseline_seconds=baseline[0],
            slowdown_ratio=baseline[1],
            reference_seconds=reference[0],
            drift_ratio=reference[1],
        )


def build_device_snapshots(
    registry: SeriesRegistry, selection: Mapping[DeviceLabels, list[PhysicalDevice]], previous: Iterable[DeviceSnapshot]
) -> list[DeviceSnapshot]:
    """Return sorted snapshots of the devices in `selection`, each with the physical devices listed there.

    They reuse the label tuples of the `previous` snapshots.
    """
    previous_tables = {snapshot.identity: snapshot.table for snapshot in previous}
    peer_comparisons = build_peer_comparisons(
        [physical_device for physical_devices in selection.values() for physical_device in physical_devices],
        registry.devices.values(),
    )
    snapshots = []
    for identity in sorted(selection, key=lambda key: (key[0], len(key[1]), key[1])):
        device = registry.devices[identity]
        physical_devices = [
            PhysicalDeviceSnapshot(device, physical_device, peer_comparisons[physical_device], registry.context)
            for physical_device in selection[identity]
        ]
        table = KernelTable(device, physical_devices, previous_tables.get(identity))
        snapshots.append(DeviceSnapshot(device, physical_devices, table, registry.signature_cache.entries))
    return snapshots
