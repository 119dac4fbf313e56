"""A snapshot of one device's kernel series, as columns."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proftail.aggregation.core import counters, groupby
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.metric_family import Labels
from proftail.aggregation.live.device import DeviceState
from proftail.aggregation.live.kernel_series import UNKNOWN_MAX_NS
from proftail.aggregation.live.physical_device import BASELINE, REFERENCE
from proftail.aggregation.live.snapshot.model import KernelDetail
from proftail.aggregation.live.snapshot.physical_device_snapshot import PhysicalDeviceSnapshot, get_max_ratio_columns
from proftail.aggregation.live.window import WindowSlot, merge_contents
from proftail.aggregation.live.window_statistics import WindowStatistics
from proftail.parsers.batch import CounterKey, Floats, Keys
from proftail.parsers.roles import KernelRole

LATENCY_STATISTICS = ("avg", "min", "max", "p50", "p99")


def round_significant(values: Floats) -> Floats:
    """Round `values` to six significant digits, which shortens them and hides the order of summation."""
    magnitude = np.abs(np.nan_to_num(values))
    scale = 10.0 ** np.maximum(5 - np.floor(np.log10(np.where(magnitude > 0, magnitude, 1))), 0)
    result: Floats = np.rint(values * scale) / scale
    return result


def replace_nan_with_none(values: NDArray[Any]) -> list[Any]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _get_bound_level(bound: counters.BoundingUnit) -> str | None:
    """Classify the bounding unit as "at", "near" or "far" from saturation. Return None if there is no unit."""
    return ("at" if bound.saturated else "near" if bound.is_near_saturation else "far") if bound.unit else None


class KernelTable:
    """A device's kernel series, sorted by name. NaN means absent.

    It refers only to data that is never mutated, so it is thread-safe.
    """

    def __init__(
        self, device: DeviceState, physical_devices: list[PhysicalDeviceSnapshot], previous: KernelTable | None
    ) -> None:
        kernels = device.kernels
        contents = [physical_device.statistics.contents for physical_device in physical_devices] or [
            WindowSlot().get_contents()
        ]
        self.statistics = (
            physical_devices[0].statistics if len(physical_devices) == 1 else WindowStatistics(merge_contents(contents))
        )
        self.trend = device.newest_device.window.get_trend()
        self.raw_names = dict(kernels.raw_names)
        self.names = kernels.names
        if previous and previous.names is self.names:
            self.keys: Keys = previous.keys
            self.labels: list[Labels] = previous.labels
        else:
            self.keys = np.fromiter(self.names, np.uint64, len(self.names))
            self.labels = [(device.workload, device.device, *name) for name in self.names.values()]
        totals = groupby.select_rows(kernels.totals, np.searchsorted(kernels.totals["key"], self.keys))

        latencies = self._align_table(self.statistics.latencies)
        self.counter_values: dict[CounterKey, Floats] = {}
        if counter_values := self.statistics.counter_values:
            rows, is_present = groupby.locate_keys(self.statistics.contents.counters["key"], self.keys)
            table = round_significant(np.where(is_present, np.array(list(counter_values.values()))[:, rows], np.nan))
            self.counter_values = dict(zip(counter_values, table, strict=True))
        slowdown, slow_windows = get_max_ratio_columns(physical_devices, BASELINE, self.keys)
        drift, drift_windows = get_max_ratio_columns(physical_devices, REFERENCE, self.keys)
        has_tensors = totals["input"] + totals["output"] > 0
        has_max = (totals["calls"] > 0) & (totals["max"] != UNKNOWN_MAX_NS)
        self.columns: dict[str, NDArray[Any]] = {
            "cost": totals["cost"],
            "calls": totals["calls"],
            "seconds": totals["time"] / 1e9,
            "total_max": np.where(has_max, totals["max"] / 1e9, np.nan),
            "input": np.where(has_tensors, totals["input"], np.nan),
            "output": np.where(has_tensors, totals["output"], np.nan),
            "window_calls": np.nan_to_num(latencies["calls"]).astype(np.int64),
            "window_seconds": np.nan_to_num(latencies["time"]) / 1e9,
            **{name: np.rint(latencies[name] * 100) / 1e11 for name in LATENCY_STATISTICS},
            "slowdown": slowdown.round(4),
            "slow_windows": slow_windows,
            "drift": drift.round(4),
            "drift_windows": drift_windows,
            "role": np.array([kernels.roles.get(key, 0) for key in self.names], np.int64),
            "cube_utilization": counters.compute_cube_utilization(self.counter_values, len(self.keys)),
            "memory_bound": round_significant(counters.compute_memory_bound(self.counter_values, len(self.keys))),
        }

    def _align_table(self, table: GroupedSums) -> GroupedSums:
        """Return the columns of `table` in the order of `keys`, with NaN for missing rows."""
        rows, is_present = groupby.locate_keys(table["key"], self.keys)
        rows[~is_present] = -1
        return {name: np.append(table[name], np.nan)[rows] for name in table.keys() - {"key"}}

    @cached_property
    def bounds(self) -> list[counters.BoundingUnit]:
        return counters.find_bounding_units(self.counter_values, len(self.keys))

    @cached_property
    def details(self) -> list[KernelDetail]:
        """One `KernelDetail` per kernel series, in the table's order, with None for absent values."""
        columns = self.columns
        means = [
            groupby.lookup_values(slot, "time", self.keys) / groupby.lookup_values(slot, "calls", self.keys) / 1e9
            for slot in self.trend
        ]
        trends = round_significant(np.reshape(means, (len(means), len(self.keys)))).T
        fields = (
            [f"{key:014x}" for key in self.keys.tolist()],
            *zip(*self.labels, strict=True),
            *(columns[c].tolist() for c in ("calls", "seconds")),
            replace_nan_with_none(columns["total_max"]),
            *(columns[c].tolist() for c in ("window_calls", "window_seconds")),
            *(replace_nan_with_none(columns[column]) for column in (*LATENCY_STATISTICS, "slowdown")),
            np.nan_to_num(columns["slow_windows"]).astype(np.int64).tolist(),
            replace_nan_with_none(columns["cube_utilization"]),
            replace_nan_with_none(columns["memory_bound"]),
            [bound.unit or None for bound in self.bounds],
            [replace_nan_with_none(trend) for trend in trends],
            replace_nan_with_none(columns["drift"]),
            [KernelRole(role).name.lower() for role in columns["role"].tolist()],
            map(_get_bound_level, self.bounds),
            [self.raw_names.get(key, ()) for key in self.keys.tolist()],
        )
        return [KernelDetail(*values) for values in zip(*fields, strict=True)]
