"""Allocates the host's series budget.

Counters are admitted as they are created, each kind up to its own limit. Gauges get the remainder.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from proftail.aggregation.live.histogram import SERIES_PER_HISTOGRAM as HISTOGRAM_SERIES
from proftail.parsers.batch import Floats, Ints, Mask

SELF_METRIC_SERIES = 106  # Reserved for `proftail_*` and `process_*`. Any excess reduces the gauge budget.
DAEMON_SERIES = SELF_METRIC_SERIES - 8  # Excludes the aggregator's self-metrics and the checkpoint age.
KERNEL_SERIES = 3  # Calls, time and slowdown.
COLLECTIVE_SERIES = 3
HOST_CALL_SERIES = 2
DEVICE_SERIES = 31  # Includes the device's overflow series for kernels and collectives.
INCUMBENT_BONUS = 1.5  # The cost factor by which a kernel must exceed another to take over its gauges.
_TYPICAL_DEVICE_COUNT = 8


class SeriesUsage(NamedTuple):
    """The number of existing entries of each kind, excluding `__other__` entries."""

    workloads: int
    devices: int
    kernels: int
    collectives: int
    op_types: int
    host_calls: int = 0  # Includes their `__other__` entries.

    @property
    def max_series(self) -> int:
        """The maximum number of series for these entries, plus one overflow device and workload."""
        return (
            SELF_METRIC_SERIES
            + (self.devices + 1) * DEVICE_SERIES
            + self.kernels * KERNEL_SERIES
            + self.collectives * COLLECTIVE_SERIES
            + self.host_calls * HOST_CALL_SERIES
            + (self.op_types + self.workloads + 1) * HISTOGRAM_SERIES
        )


class SeriesBudget:
    """The limit for each kind of counter, derived from the total series `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.devices = max(limit // 250, min(16, limit // 120))
        # 4,000 kernels for 20,000 series, which is 500 on each of 8 devices. A small budget gives kernels a smaller
        # share, to leave capacity for the gauges that alerts need.
        self.kernels = max(limit // 10, (limit - 8000) // KERNEL_SERIES)
        self.spare_kernels = self.kernels // 20  # For expensive kernels that first run late.
        self.collectives = limit // 10 // COLLECTIVE_SERIES
        self.host_calls = limit // 40 // HOST_CALL_SERIES
        self.op_types = max(limit * 12 // 100, (limit - 8000) // 3) // HISTOGRAM_SERIES

    def can_admit_device(self, usage: SeriesUsage) -> bool:
        # The last tenth is reserved for the counters of benchmark results.
        capacity = self.limit * 89 // 100 - usage.max_series
        return usage.devices < self.devices and capacity >= DEVICE_SERIES + HISTOGRAM_SERIES

    def get_kernel_capacity(self, usage: SeriesUsage, reserved: int) -> int:
        return self._get_capacity(usage, self.kernels - usage.kernels - reserved, KERNEL_SERIES)

    def count_reserved_kernels(self, other_kernel_counts: Sequence[int]) -> int:
        """Return the number of kernel entries to reserve for devices, known or not, that have few kernels yet."""
        per_device = min(self.kernels // _TYPICAL_DEVICE_COUNT, 24)
        kernel_counts = sorted([*other_kernel_counts, *[0] * _TYPICAL_DEVICE_COUNT], reverse=True)
        return sum(max(per_device - kernel_count, 0) for kernel_count in kernel_counts[: _TYPICAL_DEVICE_COUNT - 1])

    def get_pinned_capacity(self, usage: SeriesUsage) -> int:
        return self._get_capacity(usage, self.limit, KERNEL_SERIES)

    def get_collective_capacity(self, usage: SeriesUsage) -> int:
        return self._get_capacity(usage, self.collectives - usage.collectives, COLLECTIVE_SERIES)

    def get_op_type_capacity(self, usage: SeriesUsage) -> int:
        return self._get_capacity(usage, self.op_types - usage.op_types, HISTOGRAM_SERIES)

    def _get_capacity(self, usage: SeriesUsage, remaining_entries: int, series_per_entry: int) -> int:
        return max(min(remaining_entries, (self.limit * 85 // 100 - usage.max_series) // series_per_entry), 0)


class SeriesTier(NamedTuple):
    """A group of series that a kernel gets either completely or not at all."""

    share: float
    costs: Ints  # The number of series, by kernel.
    priorities: Floats  # By kernel. The highest are allocated first.


def allocate_series(capacity: int, tiers: Sequence[SeriesTier]) -> list[Mask]:
    """Return a mask of the kernels that get each tier, within `capacity` series in all.

    Each tier is first allocated its share, and then what the other tiers left unused.
    """
    orders = [np.argsort(-tier.priorities, kind="stable") for tier in tiers]
    cumulative_costs = [np.cumsum(tier.costs[order]) for tier, order in zip(tiers, orders, strict=True)]

    def count_fitting_series(tier: int, allowed: float) -> int:
        return int(cumulative_costs[tier][cumulative_costs[tier] <= allowed].max(initial=0))

    allocated = [count_fitting_series(index, capacity * tier.share) for index, tier in enumerate(tiers)]
    masks = []
    for index, order in enumerate(orders):
        allocated[index] = count_fitting_series(index, allocated[index] + capacity - sum(allocated))
        is_selected = np.zeros(len(order), np.bool_)
        is_selected[order] = cumulative_costs[index] <= allocated[index]
        masks.append(is_selected & (tiers[index].costs > 0))
    return masks
