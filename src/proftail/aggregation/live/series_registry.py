"""Creates, replaces and expires the series of one host within its budget."""

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct, field

from proftail.aggregation.core.config import AggregatorOptions
from proftail.aggregation.core.names import OTHER, KernelName
from proftail.aggregation.live.baselines import BaselineRegistry
from proftail.aggregation.live.budget import SeriesBudget, SeriesUsage
from proftail.aggregation.live.device import MAX_GROUPS, OVERFLOW_COLLECTIVE, DeviceState
from proftail.aggregation.live.histogram import DurationHistograms
from proftail.aggregation.live.host_calls import HostCallSeries
from proftail.aggregation.live.kernel_series import EXPENSIVE_SHARE, REPLACEMENT_FACTOR, KernelCapacity
from proftail.aggregation.live.physical_device import HostContext
from proftail.aggregation.live.signature_cache import SignatureCache
from proftail.aggregation.live.window import MIN_RETENTION_SECONDS, SLOTS_PER_WINDOW

DeviceLabels = tuple[str, str]  # Workload and device.
_OVERFLOW_DEVICE = (OTHER, OTHER)
_RESERVE_SECONDS = 60  # The devices of a job deliver their first kernels within this time.
_MIN_FREQUENT_CALLS = 100
_IDLE_DISCOUNT = 1 / 16  # The cost factor for kernels that have left the window, such as warm-up kernels.


class _KernelCandidate(NamedTuple):
    cost: float
    identity: DeviceLabels
    key: int
    has_priority: bool  # For an overflow kernel: it is expensive. For a kernel with a series: it is in the window.


class SeriesRegistry(Struct, dict=True, eq=False):
    """All series and baselines of one host."""

    devices: dict[DeviceLabels, DeviceState] = field(name="devices", default_factory=dict)
    baselines: BaselineRegistry = field(name="baselines", default_factory=BaselineRegistry)
    histograms: DurationHistograms = field(name="histograms", default_factory=DurationHistograms)
    host_calls: HostCallSeries = field(name="host_calls", default_factory=HostCallSeries)
    signature_cache: SignatureCache = field(name="descriptions", default_factory=SignatureCache)
    max_series: int = field(name="limit", default=0)
    epoch: int = field(name="epoch", default=0)
    overflow_calls: int = field(name="folded_calls", default=0)
    replaced_series_count: int = field(name="replaced", default=0)
    shortened_calls: int = field(name="shortened_calls", default=0)
    future_timestamps: int = field(name="future_timestamps", default=0)

    def apply_options(self, options: AggregatorOptions) -> Self:
        """Apply `options`, removing series if they lower `max_series`. Call this before any other method."""
        self.options = options
        self.budget = SeriesBudget(options.max_series)
        self.context = HostContext(options, self.baselines, self.signature_cache)
        self._pinned_pattern = re.compile("|".join(map(fnmatch.translate, options.pinned_kernels)) or "(?!)")
        self._usage_when_full: SeriesUsage | None = None
        self.baselines.apply_options(options)
        for identity, device in self.devices.items():
            device.attach_context(*identity, self.context)
        if options.max_series < self.max_series:
            self._fit_lowered_budget()
        self.max_series = options.max_series
        return self

    def get_usage(self) -> SeriesUsage:
        """Return the current counts of each item that the series budget limits."""
        devices = self.devices.values()
        regular_devices = self.devices.keys() - {_OVERFLOW_DEVICE}
        return SeriesUsage(
            workloads=len({workload for workload, _ in regular_devices}),
            devices=len(regular_devices),
            kernels=sum(len(device.kernels) for device in devices),
            collectives=sum(len(d.collectives.rows.keys() - {OVERFLOW_COLLECTIVE}) for d in devices),
            op_types=len(self.histograms),
            host_calls=len(self.host_calls.rows),
        )

    def record_overflow(self) -> None:
        """Increment `epoch` at a new overflow: arrival order decided who got the last series, and a replay may
        differ.
        """
        if (usage := self.get_usage()) != self._usage_when_full:
            self._usage_when_full = usage
            self.epoch += 1

    def get_or_create_device(self, identity: DeviceLabels, now: float) -> DeviceState:
        """Return the state for `identity`, creating it if needed. Past the limit, return the overflow device's."""
        if identity not in self.devices and not self.budget.can_admit_device(self.get_usage()):
            identity = _OVERFLOW_DEVICE
            self.record_overflow()
        if identity not in self.devices:
            self.devices[identity] = DeviceState(created_at=now).attach_context(*identity, self.context)
        return self.devices[identity]

    def is_pinned(self, name: KernelName) -> bool:
        return self._pinned_pattern.match(name.kernel) is not None

    def get_kernel_capacity(self, device: DeviceState, now: float) -> KernelCapacity:
        """Return the kernel capacity available to `device`. Part of it is reserved while the device is new."""
        budget, usage = self.budget, self.get_usage()
        other_kernel_counts = [len(other.kernels) for other in self.devices.values() if other is not device]
        reserved = (
            budget.count_reserved_kernels(other_kernel_counts) if now - device.created_at < _RESERVE_SECONDS else 0
        )
        return KernelCapacity(
            budget.get_kernel_capacity(usage, reserved),
            budget.get_kernel_capacity(usage, reserved - budget.spare_kernels),
            budget.get_pinned_capacity(usage),
            self.is_pinned,
        )

    def sample_idle_devices(self, active_run_ids: set[str]) -> None:
        """Sample the windows of devices that a workload has left, because no execution will advance them."""
        physical_devices = [
            (d, physical_device) for _, d in sorted(self.devices.items()) for physical_device in d.physical_devices
        ]
        newest_slots: dict[tuple[str, str], int] = defaultdict(int)
        for _, physical_device in physical_devices:
            newest_slots[physical_device.group_key[:2]] = max(
                newest_slots[physical_device.group_key[:2]], physical_device.window.newest_slot
            )
        for device, physical_device in physical_devices:
            if physical_device.run_id not in active_run_ids or physical_device not in device.get_current_devices():
                device.add_samples(
                    physical_device,
                    physical_device.take_samples(before=newest_slots[physical_device.group_key[:2]] - SLOTS_PER_WINDOW),
                )

    def rewind_clock(self, devices: Iterable[DeviceState], now: float, tolerance: float) -> bool:
        """Rewind `devices` after a backward clock step of over `tolerance` seconds. Return whether any changed."""
        if rewound_count := sum(device.rewind_clock(now, int((now + tolerance) * 1e9)) for device in devices):
            for group in self.baselines.groups.values():
                group.rewind_clock(now)
        return bool(rewound_count)

    def expire_series(self, now: float) -> bool:
        """Remove idle series, and any beyond a lowered budget. Return whether any were removed."""
        old_count = self._count_series()
        cutoff = now - self.options.series_expiry_seconds
        by_age = sorted(self.devices, key=lambda identity: -self.devices[identity].window.last_arrival_time)
        for rank, identity in enumerate(by_age):
            window = self.devices[identity].window
            # Near the device limit, an idle device is removed as soon as it is stale.
            is_evictable = window.last_arrival_time < cutoff or rank >= self.budget.devices * 3 // 4
            if rank > self.budget.devices or (is_evictable and not window.is_fresh(now)):
                del self.devices[identity]
        usage = self.get_usage()
        for device in self.devices.values():
            device.remove_stale_devices(now)
            stale_cutoff = now - device.window.retention_seconds
            self._expire_kernels(device, min(cutoff, stale_cutoff))
            # Each job creates new groups, so near the limit those of past jobs are removed early.
            has_capacity = self.budget.get_collective_capacity(usage) and len(device.get_groups()) < MAX_GROUPS
            collective_cutoff = min(cutoff, stale_cutoff) if has_capacity else stale_cutoff
            device.collectives.expire_rows(collective_cutoff)
        self._expire_histograms(now, cutoff if self.budget.get_op_type_capacity(usage) else now)
        retentions = (device.window.retention_seconds for device in self.devices.values())
        self.host_calls.expire_series(
            self.budget.host_calls, cutoff, now - max(retentions, default=MIN_RETENTION_SECONDS)
        )
        changed = self._count_series() != old_count
        self.epoch += changed
        return changed

    def _expire_histograms(self, now: float, cutoff: float) -> None:
        """Remove the histograms last updated before both `cutoff` and their workload's retention period, and those of
        workloads without a device.
        """
        retentions: dict[str, float] = defaultdict(float)
        for (workload, _), device in self.devices.items():
            retentions[workload] = max(retentions[workload], device.window.retention_seconds)
        cutoffs = {workload: min(cutoff, now - retention) for workload, retention in retentions.items()}
        self.histograms.remove_rows(
            [key for key, row in self.histograms.rows.items() if row.updated_at < cutoffs.get(key[0], math.inf)]
        )

    def _expire_kernels(self, device: DeviceState, cutoff: float) -> None:
        """Remove the unpinned kernel series of `device` that were last seen before `cutoff`."""
        kernels = device.kernels
        idle_keys = kernels.totals["key"][kernels.totals["seen"] < cutoff].tolist()
        if idle_keys := [key for key in idle_keys if not self.is_pinned(kernels.names[key])]:
            kernels.remove_series(idle_keys)

    def _count_series(self) -> int:
        device_counts = (1 + len(d.kernels.names) + len(d.collectives.rows) for d in self.devices.values())
        return len(self.histograms.rows) + len(self.host_calls.rows) + sum(device_counts)

    def replace_cheap_kernels(self, now: float) -> bool:
        """Give series to overflow kernels that cost much more than the cheapest kernels with a series.

        Free capacity is used first, even if reserved, because a replaced series loses its counts. Return whether any
        kernel got a series.
        """
        candidates = sorted(self._list_overflow_candidates(now), reverse=True)
        if not candidates:
            return False
        replaceable = iter(sorted(self._list_replaceable_kernels(now)))
        cheapest = next(replaceable, None)
        capacity = self.budget.get_kernel_capacity(self.get_usage(), -self.budget.spare_kernels)
        promoted: list[_KernelCandidate] = []
        evicted = []
        for candidate in candidates:
            if cheapest is None or candidate.cost <= REPLACEMENT_FACTOR * cheapest.cost:
                break
            if len(promoted) < capacity:
                promoted.append(candidate)
            elif candidate.has_priority or not cheapest.has_priority:
                promoted.append(candidate)
                evicted.append(cheapest)
                cheapest = next(replaceable, None)
        self._remove_kernels(evicted)
        for identity, keys in _group_by_device(promoted).items():
            self.devices[identity].kernels.promote_kernels(keys, now)
        self.replaced_series_count += len(evicted)
        self.epoch += bool(promoted)
        return bool(promoted)

    def _list_overflow_candidates(self, now: float) -> list[_KernelCandidate]:
        """Return the overflow kernels that are pinned, expensive or frequent. One-off names replace nothing."""
        candidates = []
        for identity, device in self.devices.items():
            kernels = device.kernels
            if not device.window.is_fresh(now):
                continue
            min_expensive_cost = EXPENSIVE_SHARE * float(kernels.totals["cost"].sum())
            columns = (kernels.overflow[column].tolist() for column in ("key", "cost", "calls"))
            for key, cost, calls in zip(*columns, strict=True):
                if self.is_pinned(kernels.overflow_names[key]):
                    candidates.append(_KernelCandidate(math.inf, identity, key, True))
                elif cost >= min_expensive_cost or calls >= _MIN_FREQUENT_CALLS:
                    candidates.append(_KernelCandidate(cost, identity, key, cost >= min_expensive_cost))
        return candidates

    def _list_replaceable_kernels(self, now: float) -> list[_KernelCandidate]:
        """Return the kernels whose series may be replaced: all except the pinned and overflow ones."""
        candidates = []
        for identity, device in self.devices.items():
            totals, names = device.kernels.totals, device.kernels.names
            is_fresh = device.window.is_fresh(now)
            recent = [
                physical_device.get_statistics().contents.kernels["key"]
                for physical_device in device.get_current_devices()
            ]
            in_window = np.isin(totals["key"], np.concatenate(recent))
            is_active = is_fresh & (in_window | (totals["calls"] == 0))
            costs = totals["cost"] * np.where(is_active, 1, is_fresh * _IDLE_DISCOUNT)
            columns = (totals["key"], costs, is_active)
            candidates += [
                _KernelCandidate(cost, identity, key, has_priority)
                for key, cost, has_priority in zip(*(column.tolist() for column in columns), strict=True)
                if names[key].kernel != OTHER and not self.is_pinned(names[key])
            ]
        return candidates

    def _remove_kernels(self, candidates: list[_KernelCandidate]) -> None:
        for identity, keys in _group_by_device(candidates).items():
            self.devices[identity].kernels.remove_series(keys)

    def _fit_lowered_budget(self) -> None:
        """Expire series, then remove the cheapest kernel, op type and collective series that exceed the budget."""
        now = max((device.window.last_arrival_time for device in self.devices.values()), default=0.0)
        self.expire_series(now)
        self._remove_kernels(sorted(self._list_replaceable_kernels(now), reverse=True)[self.budget.kernels :])
        op_types = [key for key in self.histograms.sort_series(-1) if key[1] != OTHER]
        self.histograms.remove_rows(op_types[self.budget.op_types :])
        collectives = [
            (row.sums[1], identity, key)
            for identity, device in self.devices.items()
            for key, row in device.collectives.rows.items()
            if key != OVERFLOW_COLLECTIVE
        ]
        for _, identity, key in sorted(collectives, reverse=True)[self.budget.collectives :]:
            del self.devices[identity].collectives.rows[key]
        self.epoch += 1


def _group_by_device(candidates: list[_KernelCandidate]) -> dict[DeviceLabels, list[int]]:
    keys = defaultdict(list)
    for candidate in candidates:
        keys[candidate.identity].append(candidate.key)
    return keys
