"""The latency and slowdown ratios of the costliest kernels and the whole device in recent windows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.regression import DEVICE_KEY
from proftail.aggregation.live.window_statistics import BaselineComparison
from proftail.parsers.batch import Floats, Keys

MAX_WINDOWS = 72
_MAX_KERNELS = 24  # This many of the costliest kernels are recorded, and as many slow ones.


class WindowRecord(NamedTuple):
    """The history record of one window. Recorded windows do not overlap."""

    slot: int
    end_ns: int
    keys: Keys
    values: Floats  # For each key: seconds per call, baseline ratio and reference ratio. NaN is unknown.

    @classmethod
    def from_comparisons(
        cls,
        slot: int,
        end_ns: int,
        baseline: BaselineComparison,
        reference: BaselineComparison,
        slow_kernels: Iterable[int],
    ) -> WindowRecord:
        """Build the record of one window: the mean seconds per call and both ratios of the device, the costliest
        kernels and the costliest of `slow_kernels`.
        """
        kernels = baseline.statistics.contents.kernels
        by_cost = kernels["key"][np.argsort(-kernels["time"])]
        slowest = by_cost[np.isin(by_cost, np.fromiter(slow_kernels, np.uint64))]
        keys = np.unique(np.r_[np.array([DEVICE_KEY], np.uint64), by_cost[:_MAX_KERNELS], slowest[:_MAX_KERNELS]])
        time, calls = (groupby.lookup_values(kernels, column, keys) for column in ("time", "calls"))
        ratios = (
            groupby.lookup_values(comparison.ratios, "reported_ratio", keys) for comparison in (baseline, reference)
        )
        return cls(slot, end_ns, keys, np.column_stack([time / calls / 1e9, *ratios]).astype("f4"))
