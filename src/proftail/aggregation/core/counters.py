"""Sums hardware counters, derives their ratios from the sums, and identifies the unit that bounds a kernel."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core.groupby import GroupedSums
from proftail.parsers.batch import Batch, CounterKey, Floats, Ints, LateCounters

CounterValues = Mapping[CounterKey, Floats]
"""The value of each counter by group; NaN where it was not collected."""

# The share of cycles at which a unit counts as the bound. Those for the cube and for memory are
# msprof-analyze's for cube operators; the other units take the cube's.
_UNIT_THRESHOLDS = {
    "cube": (("mac",), 0.8),
    "vector": (("vec",), 0.8),
    "memory": (("mte2", "mte3"), 0.95),
    "scalar": (("scalar",), 0.8),
    "fixpipe": (("fixpipe",), 0.8),
    "mte1": (("mte1",), 0.8),
}
_NEAR_SATURATION = 0.85  # The fraction of its threshold from which a unit is nearly saturated.
_MIN_COMPUTE_RATIO = 0.01  # Below this share of cycles, compute is too small to divide by.


class BoundingUnit(NamedTuple):
    """The hardware unit that bounds a kernel."""

    unit: str  # A key of `_UNIT_THRESHOLDS`; empty without pipe counters.
    saturated: bool  # False: no unit reaches its threshold, and this one comes nearest.
    is_near_saturation: bool = False  # It is saturated or nearly saturated.


def sum_counters(batch: Batch | LateCounters, rows: Ints, group_index: Ints, group_count: int) -> GroupedSums:
    """Return the counters of `rows` summed by `group_index`, as columns without a `key`."""
    if not batch.counters:
        return {}
    # The other rows go to an extra group, which is cheaper than copying every counter.
    group = np.full(len(batch.op), group_count)
    group[rows] = group_index
    summed: dict[int, Floats] = {}
    columns = {}
    for counter_key, pair in batch.counters.items():
        for part, values in zip(("count", "base"), pair, strict=True):
            if id(values) not in summed:
                summed[id(values)] = np.bincount(group, values, group_count + 1)[:-1].astype(np.float64)
            columns["/".join((part, *counter_key))] = summed[id(values)]
    return columns


def compute_counter_values(sums: GroupedSums) -> dict[CounterKey, Floats]:
    """Return each counter's ratio from the columns of `sum_counters` in `sums`. Other columns are ignored."""
    values = {}
    for column in sorted(sums):
        part, _, counter_key = column.partition("/")
        if part == "count" and counter_key:
            values[CounterKey(*counter_key.split("/", 2))] = divide_or_nan(sums[column], sums[f"base/{counter_key}"])
    return values


def divide_or_nan(numerator: Floats | Ints, denominator: Floats | Ints) -> Floats:
    """Return `numerator / denominator`, with NaN where `denominator` is not positive."""
    result: Floats = np.divide(numerator, denominator, out=np.full(len(numerator), np.nan), where=denominator > 0)
    return result


def _compute_maximum(values: CounterValues, group_count: int, family: str, *names: str) -> Floats:
    """Return each group's maximum over the counters `names` of `family`; NaN if it has none."""
    largest = np.full(group_count, np.nan)
    for counter_key, column in values.items():
        if counter_key.family == family and counter_key.name in names:
            largest = np.fmax(largest, column)
    return largest


def compute_cube_utilization(values: CounterValues, group_count: int) -> Floats:
    """Return each group's utilization, at most 1: counters run slightly longer than the task that they measure."""
    utilization: Floats = np.minimum(_compute_maximum(values, group_count, "cube_utilization", ""), 1)
    return utilization


def compute_memory_bound(values: CounterValues, group_count: int) -> Floats:
    """Return each group's MTE2 ratio divided by the larger of MAC and vector. A mix kernel uses the busier core's
    MTE2.
    """
    compute = _compute_maximum(values, group_count, "pipe", "mac", "vec")
    return divide_or_nan(
        _compute_maximum(values, group_count, "pipe", "mte2"), compute * (compute >= _MIN_COMPUTE_RATIO)
    )


def find_bounding_units(values: CounterValues, group_count: int) -> list[BoundingUnit]:
    """Return, for each group, the unit whose pipe ratio is highest relative to its threshold."""
    loads = np.nan_to_num(
        [_compute_maximum(values, group_count, "pipe", *pipes) / limit for pipes, limit in _UNIT_THRESHOLDS.values()]
    )
    units = list(_UNIT_THRESHOLDS)
    return [
        BoundingUnit(units[unit] if load > 0 else "", load >= 1, load >= _NEAR_SATURATION)
        for unit, load in zip(loads.argmax(0).tolist(), loads.max(0).tolist(), strict=True)
    ]
