"""Builds snapshots and metric families from the series registry, within the series budget."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct, field

from proftail.aggregation.core import groupby
from proftail.aggregation.core.metric_family import Labels, MetricFamily
from proftail.aggregation.core.names import OTHER, KernelName
from proftail.aggregation.live.benchmark_series import BenchmarkSeries
from proftail.aggregation.live.budget import INCUMBENT_BONUS, SeriesTier, allocate_series
from proftail.aggregation.live.physical_device import REFERENCE
from proftail.aggregation.live.series_registry import SeriesRegistry
from proftail.aggregation.live.snapshot.device_snapshot import DeviceSnapshot, build_device_snapshots
from proftail.aggregation.live.snapshot.kernel_table import LATENCY_STATISTICS, KernelTable
from proftail.aggregation.live.snapshot.metrics import build_family, build_family_with_extra_labels
from proftail.aggregation.live.snapshot.model import HostCallDetail, Snapshot, Verdict
from proftail.aggregation.live.snapshot.top_signatures import SIGNATURE_SERIES, SIGNATURES_PER_WORKLOAD, TopSignatures
from proftail.aggregation.live.snapshot.verdicts import VERDICT_SERIES, build_verdict_families
from proftail.parsers.batch import ExecutionKind, Floats, Keys, Mask
from proftail.parsers.roles import KernelRole

_COUNTER_METRICS = {
    "pipe": "npu_kernel_pipe_ratio",
    "bandwidth": "npu_kernel_bandwidth_bytes_per_second",
    "cache_hit": "npu_kernel_cache_hit_ratio",
}
# The tiers of kernel series that are allocated by cost, and each tier's share of the capacity.
_TIER_SHARES = {"latency": 0.42, "hardware": 0.44, "streak": 0.07, "drift": 0.05, "role": 0.02}
_ALERT_COLUMNS = {"streak": "slow_windows", "drift": "drift_windows"}
_ALERT_BONUS = 1e30
_NO_KEYS: Keys = np.empty(0, np.uint64)


class _MetricColumn(NamedTuple):
    metric: str
    extra_labels: Labels
    values: Floats  # For each kernel of the host.
    tier: str = ""  # Empty if every kernel gets the series.


def count_series(families: Sequence[MetricFamily]) -> int:
    return sum(len(f.series) * (len(f.buckets) + 3 if f.buckets else 1) for f in families)


def _group_into_families(samples: Iterator[tuple[str, Labels, float | None]]) -> list[MetricFamily]:
    """Group `(metric name, labels, value)` samples into families, skipping values that are None."""
    by_name: dict[str, dict[Labels, float]] = defaultdict(dict)
    for name, labels, value in samples:
        if value is not None:
            by_name[name][labels] = value
    return [
        build_family(name, list(values_by_labels), list(values_by_labels.values()))
        for name, values_by_labels in by_name.items()
    ]


def _generate_device_samples(device_snapshot: DeviceSnapshot) -> Iterator[tuple[str, Labels, float | None]]:
    """Yield `(metric name, labels, value)` for the device's and its collectives' metrics. None means absent."""
    device, unattributed = device_snapshot.get_summary(), device_snapshot.totals.get_total(ExecutionKind.UNATTRIBUTED)
    values = {
        "npu_device_kernel_calls_total": device.calls,
        "npu_device_kernel_time_seconds_total": device.kernel_seconds,
        "npu_device_profiled_seconds_total": device_snapshot.totals.split.profiled_ns / 1e9,
        "npu_device_compute_seconds_total": device.compute_seconds,
        "npu_device_communication_seconds_total": device.communication_seconds,
        "npu_device_idle_seconds_total": device.idle_seconds,
        "npu_device_busy_ratio": device.busy_ratio,
        "npu_device_last_kernel_timestamp_seconds": device.last_kernel_timestamp,
        "npu_device_baseline_coverage_ratio": device.baseline_coverage_ratio,
        "npu_device_slowdown_ratio": device.slowdown_ratio,
        "npu_device_slow_windows": device.slowdown_ratio and device.slow_windows,
        "npu_device_straggler_ratio": device.straggler_ratio,
        "npu_device_straggler_windows": device.straggler_ratio and device.straggler_windows,
        "npu_device_drift_ratio": device.drift_ratio,
        "npu_device_frequency_hertz": device.frequency_hertz,
        "npu_device_waiting_seconds_total": device.waiting_seconds,
        "npu_steps_total": device.steps or None,
        "npu_step_time_seconds_total": device.step_seconds if device.steps else None,
        "proftail_unattributed_tasks_total": unattributed.calls,
        "proftail_unattributed_seconds_total": unattributed.time_ns / 1e9,
    }
    for name, value in values.items():
        yield name, device_snapshot.identity, value
    for cause, seconds in device.idle_cause_seconds.items():
        yield "npu_device_idle_cause_seconds_total", (*device_snapshot.identity, cause), seconds
    for collective in device_snapshot.collectives:
        labels = *device_snapshot.identity, collective.op, collective.group
        yield "npu_collective_calls_total", labels, collective.calls
        yield "npu_collective_time_seconds_total", labels, collective.seconds
        yield "npu_collective_bytes_total", labels, collective.payload_bytes


def _build_run_info(device_snapshots: Sequence[DeviceSnapshot]) -> MetricFamily:
    rows = [
        (device_snapshot.identity, device_snapshot.get_summary().run, 1)
        for device_snapshot in device_snapshots
        if device_snapshot.physical_devices
    ]
    return build_family_with_extra_labels("npu_run_info", rows)


def _build_kernel_columns(tables: Sequence[KernelTable]) -> list[_MetricColumn]:
    """Return one column per kernel metric and extra label, with a row for each kernel of `tables` and NaN if absent."""

    def concatenate_column(column: str) -> Floats:
        return np.concatenate([table.columns[column] for table in tables], dtype=np.float64)

    roles = concatenate_column("role")
    columns = [
        _MetricColumn("npu_kernel_calls_total", (), concatenate_column("calls")),
        _MetricColumn("npu_kernel_time_seconds_total", (), concatenate_column("seconds")),
        _MetricColumn("npu_kernel_slowdown_ratio", (), concatenate_column("slowdown")),
        _MetricColumn("npu_kernel_slow_windows", (), concatenate_column("slow_windows"), "streak"),
        _MetricColumn("npu_kernel_drift_ratio", (), concatenate_column("drift"), "drift"),
        *(
            _MetricColumn("npu_kernel_role_info", (r.name.lower(),), np.where(roles == r, 1, np.nan), "role")
            for r in (KernelRole.VARYING, KernelRole.EXPERT, KernelRole.WAITING)
        ),
        *(
            _MetricColumn(f"npu_kernel_latency_{n}_seconds", (), concatenate_column(n), "latency")
            for n in LATENCY_STATISTICS
        ),
        *(
            _MetricColumn("npu_kernel_tensor_bytes_total", (direction,), concatenate_column(direction), "hardware")
            for direction in ("input", "output")
        ),
        *(
            _MetricColumn(f"npu_kernel_{name}_ratio", (), concatenate_column(name), "hardware")
            for name in ("cube_utilization", "memory_bound")
        ),
    ]
    for counter_key in sorted({counter_key for table in tables for counter_key in table.counter_values}):
        if metric := _COUNTER_METRICS.get(counter_key.family):
            parts = [t.counter_values.get(counter_key, np.full(len(t.keys), np.nan)) for t in tables]
            columns.append(_MetricColumn(metric, counter_key[1:], np.concatenate(parts), "hardware"))
    return columns


class SnapshotBuilder(Struct, dict=True, eq=False):
    """Builds snapshots. It remembers which kernels got the series allocated by cost, so that they do not flap."""

    tier_members: dict[tuple[str, str, str], Keys] = field(
        name="holders", default_factory=dict
    )  # By workload, device, tier.
    signatures: TopSignatures = field(name="signatures", default_factory=TopSignatures)

    def attach_series(self, registry: SeriesRegistry, results: BenchmarkSeries) -> Self:
        """Set the attributes that are not stored. Call this before any other method."""
        self._registry = registry
        self._results = results
        self._snapshots_key: object = None
        self._fresh_snapshots: list[DeviceSnapshot] = []
        self._stale_snapshots: list[DeviceSnapshot] = []
        self._labels: list[Labels] = []  # Of every kernel of the host.
        # Caches the rows and labels of each column's series, because building the tuples dominates the run time.
        self._series_cache: dict[tuple[str, Labels], tuple[bytes, list[Labels]]] = {}
        return self

    def build_snapshot(self, now: float, other_series: int, revision: int) -> Snapshot:
        """Return the snapshot at `now`. `revision` must differ from the last call's if the registry has changed."""
        registry, limit = self._registry, self._registry.budget.limit
        current = {identity: device.get_current_devices() for identity, device in registry.devices.items()}
        fresh = {
            key: [c for c in physical_devices if c.window.is_fresh(now)] for key, physical_devices in current.items()
        }
        if self._snapshots_key != (revision, fresh):
            self._snapshots_key = revision, fresh
            stale_devices = {key: physical_devices for key, physical_devices in current.items() if not fresh[key]}
            self._fresh_snapshots = build_device_snapshots(registry, fresh, self._fresh_snapshots)
            self._stale_snapshots = build_device_snapshots(registry, stale_devices, self._stale_snapshots)
        device_snapshots, stale = self._fresh_snapshots, self._stale_snapshots
        families = _group_into_families(
            sample for device_snapshot in device_snapshots for sample in _generate_device_samples(device_snapshot)
        )
        calls = [
            HostCallDetail(workload, level, api, count, time_ns / 1e9)
            for (workload, level, api), ((count, time_ns), _) in sorted(registry.host_calls.rows.items())
        ]
        apis = [(item.workload, item.level, item.api) for item in calls]
        families += [
            _build_run_info(device_snapshots),
            build_family("npu_host_calls_total", apis, [item.calls for item in calls]),
            build_family("npu_host_time_seconds_total", apis, [item.seconds for item in calls]),
            build_family("npu_op_duration_seconds", *registry.histograms.get_cumulative_buckets()),
        ]
        # Computed from the maximum series count, not the current one, so that the capacity is stable.
        capacity = max(limit - registry.get_usage().max_series - other_series, 0)
        verdicts = [verdict for device_snapshot in device_snapshots for verdict in device_snapshot.list_verdicts()]
        # A drift verdict persists through a pause in profiling.
        verdicts += [v for device_snapshot in stale for v in device_snapshot.list_verdicts() if v.against == REFERENCE]
        families += self._build_budgeted_families(device_snapshots, verdicts, capacity, now)
        published_count = count_series([item for item in families if item.name.startswith("npu_")])
        self_metrics = {
            "proftail_series": published_count,
            "proftail_series_limit": limit,
            "proftail_folded_calls_total": registry.overflow_calls,
            "proftail_folded_series": sum(len(d.kernels.overflow_names) for d in registry.devices.values()),
            "proftail_replaced_series_total": registry.replaced_series_count,
            "proftail_shortened_labels_total": registry.shortened_calls,
            "proftail_future_timestamps_total": registry.future_timestamps,
        }
        families += [build_family(name, [()], [value]) for name, value in self_metrics.items()]
        sorted_families = sorted((item for item in families if item.series), key=lambda item: item.name)
        calls.sort(key=lambda item: -item.seconds)
        return Snapshot(now, registry.options.window_seconds, sorted_families, device_snapshots, calls, stale)

    def _build_budgeted_families(
        self, device_snapshots: Sequence[DeviceSnapshot], verdicts: list[Verdict], capacity: int, now: float
    ) -> list[MetricFamily]:
        """Return the families that share `capacity`. Benchmark results go first, as their counters cannot be
        dropped.
        """
        registry, limit = self._registry, self._registry.budget.limit
        columns = (
            _build_kernel_columns([device_snapshot.table for device_snapshot in device_snapshots])
            if device_snapshots
            else []
        )
        groups = [(*v.identity, *pair) for v in device_snapshots for pair in sorted(v.group_names.items())]
        workloads = len({workload for workload, _ in registry.devices})
        requested_count = sum(int(np.count_nonzero(~np.isnan(c.values))) for c in columns if c.tier)
        requested_count += SIGNATURE_SERIES * SIGNATURES_PER_WORKLOAD * workloads
        requested_count += 2 * VERDICT_SERIES * len(verdicts) + len(groups)
        families = [
            *self._results.build_families(now, max(min(limit // 4, capacity * 2 // 3), capacity - requested_count))
        ]

        def get_free_capacity() -> int:
            return max(capacity - count_series(families), 0)

        families += build_verdict_families(verdicts, get_free_capacity() // 2)
        families += _group_into_families(
            self.signatures.generate_samples(
                device_snapshots, registry.signature_cache.entries, get_free_capacity() // 3
            )
        )
        del groups[get_free_capacity() // 8 :]
        families.append(build_family("npu_collective_group_info", groups, [1] * len(groups)))
        return families + (
            self._build_kernel_families(device_snapshots, columns, get_free_capacity()) if device_snapshots else []
        )

    def _build_kernel_families(
        self, device_snapshots: Sequence[DeviceSnapshot], columns: list[_MetricColumn], capacity: int
    ) -> list[MetricFamily]:
        """Return the kernel metric families of `columns`, with only the optional tiers that fit in `capacity`
        series.
        """
        labels = [
            kernel_labels for device_snapshot in device_snapshots for kernel_labels in device_snapshot.table.labels
        ]
        if labels != self._labels:
            self._labels, self._series_cache = labels, {}
        tier_masks = self._allocate_tiers(device_snapshots, labels, columns, capacity)
        series: dict[str, list[Labels]] = defaultdict(list)
        values: dict[str, list[float]] = defaultdict(list)
        for metric, extra, column, tier in columns:
            rows = np.flatnonzero(~np.isnan(column) & tier_masks.get(tier, True))
            cached = self._series_cache.get((metric, extra))
            if cached is None or cached[0] != rows.tobytes():
                cached = rows.tobytes(), [labels[row] + extra for row in rows.tolist()]
                self._series_cache[metric, extra] = cached
            series[metric] += cached[1]
            values[metric] += column[rows].tolist()
        return [build_family(metric, series[metric], values[metric]) for metric in series]

    def _allocate_tiers(
        self,
        device_snapshots: Sequence[DeviceSnapshot],
        labels: list[Labels],
        columns: list[_MetricColumn],
        capacity: int,
    ) -> dict[str, Mask]:
        """Return a mask of the kernels that get each tier within `capacity`, and record them in `tier_members`."""
        tables = [device_snapshot.table for device_snapshot in device_snapshots]
        cost = np.concatenate([table.columns["cost"] for table in tables]) + 1.0
        if self._registry.options.pinned_kernels:
            cost[[self._registry.is_pinned(KernelName(*kernel_labels[2:])) for kernel_labels in labels]] = math.inf
        has_own_series = np.array([kernel_labels[2] != OTHER for kernel_labels in labels], np.bool_)
        tiers = []
        for name, share in _TIER_SHARES.items():
            present = [~np.isnan(column.values) & has_own_series for column in columns if column.tier == name]
            members = (
                self.tier_members.get((*device_snapshot.identity, name), _NO_KEYS)
                for device_snapshot in device_snapshots
            )
            is_member = np.concatenate(
                [groupby.locate_keys(keys, t.keys)[1] for keys, t in zip(members, tables, strict=True)]
            )
            priorities = cost * np.where(is_member, INCUMBENT_BONUS, 1)
            if windows := _ALERT_COLUMNS.get(name):  # Alerts need the slow kernels, however cheap they are.
                priorities[np.concatenate([t.columns[windows] for t in tables]) > 0] *= _ALERT_BONUS
            tiers.append(SeriesTier(share, np.sum(present, axis=0), priorities))
        tier_masks = dict(zip(_TIER_SHARES, allocate_series(capacity, tiers), strict=True))
        ends = np.cumsum([len(table.keys) for table in tables])[:-1]
        self.tier_members = {
            (*device_snapshot.identity, name): np.sort(device_snapshot.table.keys[part])
            for name, mask in tier_masks.items()
            for device_snapshot, part in zip(device_snapshots, np.split(mask, ends), strict=True)
        }
        return tier_masks
