"""One device's kernel counters: the kernels that have a series, and the overflow kernels that do not."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from proftail.aggregation.core import groupby
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.names import OTHER, KernelName, NamedOps, hash_kernel_name, sanitize_label
from proftail.parsers.batch import Ints, Keys, Mask, Op

MAX_OVERFLOW_KERNELS = 1024
EXPENSIVE_SHARE = 0.001  # Of a device's time.
REPLACEMENT_FACTOR = 2  # The cost factor by which a kernel must exceed the cheapest series to replace it.
UNKNOWN_MAX_NS = 2**63 - 1  # The `max` of a series from a state version that did not store it.
_MAX_RAW_NAMES = 5
# Time on AI CPU indicates a problem by itself, so it has a separate overflow series.
_OVERFLOW_NAMES = (KernelName(OTHER, OTHER, OTHER), KernelName(OTHER, OTHER, "AI_CPU"))
OVERFLOW_KEYS = np.array([hash_kernel_name(name) for name in _OVERFLOW_NAMES], np.uint64)
_OVERFLOW_NAMES_BY_KEY = dict(zip(OVERFLOW_KEYS.tolist(), _OVERFLOW_NAMES, strict=True))


class KernelCapacity(NamedTuple):
    """The number of kernel series that may be created, by admission class, and the predicate for pinned kernels."""

    ordinary: int
    with_expensive: int
    with_pinned: int
    is_pinned: Callable[[KernelName], bool]


class KernelSeries(Struct, dict=True, eq=False):
    """The kernel series of one device.

    `totals` has calls, time, the `max` duration, input and output bytes, the time at which each series was last `seen`,
    and its `cost`: time that decays as the window advances. `overflow` has the calls and cost of kernels without a
    series.

    `names` is sorted by name. The tables are copy-on-write, so a snapshot can share them.
    """

    totals: GroupedSums = field(
        name="totals",
        default_factory=partial(groupby.create_empty_table, "calls", "time", "max", "input", "output", "seen", "cost"),
    )
    overflow: GroupedSums = field(name="waiting", default_factory=partial(groupby.create_empty_table, "calls", "cost"))
    names: dict[int, KernelName] = field(name="names", default_factory=dict)
    overflow_names: dict[int, KernelName] = field(name="folded_names", default_factory=dict)
    raw_names: dict[int, list[str]] = field(name="raw_names", default_factory=dict)
    roles: dict[int, int] = field(name="roles", default_factory=dict)  # Of the kernels that are not steady.

    def __post_init__(self) -> None:
        self._recorded_ops: Sequence[Op] = ()

    def __len__(self) -> int:
        return len(self.names) - sum(key in self.names for key in _OVERFLOW_NAMES_BY_KEY)

    def _set_names(self, names: dict[int, KernelName]) -> None:
        self.names = dict(sorted(names.items(), key=lambda item: item[1]))
        self._recorded_ops = ()

    def has_series(self, keys: Keys) -> Mask:
        return groupby.locate_keys(self.totals["key"], keys)[1]

    def admit_kernels(
        self, new_kernels: GroupedSums, names: dict[int, KernelName], capacity: KernelCapacity, now: float
    ) -> None:
        """Create series for the pinned and the costliest of `new_kernels`. The others go to `overflow`."""
        order = np.argsort(-new_kernels["cost"], kind="stable")
        by_cost = new_kernels["key"][order].tolist()
        pinned = [key for key in by_cost if capacity.is_pinned(names[key])][: capacity.with_pinned]
        expensive_count = min(self._count_expensive(new_kernels), capacity.with_expensive)
        admitted_count = max(capacity.ordinary, expensive_count, len(pinned))
        self.overflow = groupby.merge_tables([self.overflow, new_kernels])
        self.overflow_names |= names
        self.promote_kernels(
            list(dict.fromkeys(pinned + by_cost[:admitted_count]))[:admitted_count], now, keep_cost=False
        )
        if groupby.count_rows(self.overflow) > MAX_OVERFLOW_KERNELS:
            keys = self.overflow["key"].tolist()
            priorities = np.where(
                [capacity.is_pinned(self.overflow_names[key]) for key in keys], np.inf, self.overflow["cost"]
            )
            self._filter_overflow(np.sort(np.argsort(-priorities)[:MAX_OVERFLOW_KERNELS]))

    def _count_expensive(self, new_kernels: GroupedSums) -> int:
        """Count the `new_kernels` that would soon replace a series. With a spare series, neither loses calls."""
        series_costs, cost = self.totals["cost"], new_kernels["cost"]
        if not len(series_costs):
            return 0
        threshold = max(EXPENSIVE_SHARE * (series_costs.sum() + cost.sum()), REPLACEMENT_FACTOR * series_costs.min())
        return int(np.count_nonzero(cost > threshold))

    def promote_kernels(self, keys: list[int], now: float, keep_cost: bool = True) -> None:
        """Create zeroed series for the overflow kernels `keys`."""
        if not keys:
            return
        is_promoted = np.isin(self.overflow["key"], np.array(keys, np.uint64))
        rows = groupby.select_rows(self.overflow, is_promoted)
        zeros = np.zeros(len(keys), np.int64)
        new_rows = dict.fromkeys(("calls", "time", "max", "input", "output"), zeros) | {
            "key": rows["key"],
            "seen": zeros + now,
            "cost": rows["cost"] * keep_cost,
        }
        self.totals = groupby.merge_tables([self.totals, new_rows])
        self._set_names(self.names | {key: self.overflow_names[key] for key in keys})
        self._filter_overflow(np.flatnonzero(~is_promoted))

    def _filter_overflow(self, rows: Ints) -> None:
        self.overflow = groupby.select_rows(self.overflow, rows)
        self.overflow_names = {key: self.overflow_names[key] for key in self.overflow["key"].tolist()}

    def get_series_keys(self, keys: Keys, names: list[KernelName], is_kernel: Mask) -> Keys:
        """Return the key of the series that counts each of `keys`: its own, or an overflow series."""
        has_own_series = self.has_series(keys) | ~is_kernel
        if has_own_series.all():
            return keys
        on_cpu = np.array([name.task_type == "AI_CPU" for name in names], np.int64)
        return np.where(has_own_series, keys, OVERFLOW_KEYS[on_cpu])

    def add_sums(self, sums: GroupedSums) -> None:
        """Add `sums` to the totals, and name the overflow series that this creates."""
        self.totals = groupby.merge_tables([self.totals, sums])
        if len(self.names) < groupby.count_rows(self.totals):
            in_use = OVERFLOW_KEYS[self.has_series(OVERFLOW_KEYS)].tolist()
            self._set_names(self.names | {key: _OVERFLOW_NAMES_BY_KEY[key] for key in in_use})

    def record_ops(self, series: Keys, named_ops: NamedOps, is_kernel: Mask) -> None:
        """Record each series' role and up to `_MAX_RAW_NAMES` of its raw names."""
        ops = named_ops.ops
        if ops == self._recorded_ops:  # Consecutive batches of a job usually have the same ops.
            return
        self._recorded_ops = ops
        op_indices = np.flatnonzero(is_kernel & (series == named_ops.keys))
        op_indices = op_indices[
            np.argsort(named_ops.roles[op_indices])
        ]  # Where ops share a label, the highest role wins.
        roles = self.roles | dict(zip(series[op_indices].tolist(), named_ops.roles[op_indices].tolist(), strict=True))
        self.roles = {key: role for key, role in roles.items() if role}
        for op_index in np.flatnonzero(is_kernel).tolist():
            key, raw_name = int(series[op_index]), ops[op_index].name
            recorded_names = self.raw_names.setdefault(key, [])
            if (
                len(recorded_names) < _MAX_RAW_NAMES
                and raw_name not in recorded_names
                and sanitize_label(raw_name) not in recorded_names
            ):
                self.raw_names[key] = [*recorded_names, sanitize_label(raw_name)]

    def decay_costs(self, factor: float) -> None:
        """Multiply all costs by `factor`, and forget the overflow kernels whose cost falls below 1."""
        self.totals = self.totals | {"cost": self.totals["cost"] * factor}
        self.overflow = self.overflow | {"cost": self.overflow["cost"] * factor}
        self._filter_overflow(np.flatnonzero(self.overflow["cost"] >= 1))

    def remove_series(self, keys: list[int]) -> None:
        is_removed = np.isin(self.totals["key"], np.array(keys, np.uint64))
        self.totals = groupby.select_rows(self.totals, ~is_removed)
        self._set_names({key: self.names[key] for key in self.totals["key"].tolist()})
        self.raw_names = {key: raw_name for key, raw_name in self.raw_names.items() if key in self.names}
        self.roles = {key: role for key, role in self.roles.items() if key in self.names}
