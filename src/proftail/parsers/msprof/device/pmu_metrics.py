"""Computes the vendor's columns, and the ratios for exported metrics, from summed counters."""

from collections.abc import Iterator

import numpy as np

from proftail.parsers.batch import CounterKey, Counters, Floats, Ints, Mask
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof.chips.base import Chip
from proftail.parsers.msprof.device.pmu_events import PmuMetric, Weights
from proftail.parsers.msprof.device.pmu_join import CounterSums
from proftail.parsers.msprof.metadata import DeviceSetup
from proftail.parsers.tensors import NOT_AVAILABLE

_EXECUTE_EVENT = 0x12C  # In the group whose pipe columns are spelt `_exe_`.
# A mix kernel's counters run a little longer than its sub-task.
_GRACE_NS = 10_000
_CUBE_UTILIZATION = "cube_utilization(%)"


def _divide_or_zero(numerator: Floats | Ints, denominator: Floats | Ints) -> Floats:
    """Return the quotients, with 0 for a division by zero, as in the vendor's table."""
    quotient = np.zeros(len(numerator))
    np.divide(numerator, denominator, out=quotient, where=denominator != 0)
    return quotient


class ExecutionSizes(ColumnTable):
    """The duration and block counts of each row, which the counter metrics need."""

    duration_ns = IntColumn()
    blocks = IntColumn()
    mix_blocks = IntColumn()


class PmuMetricCalculator:
    """Computes the counter metrics of one device."""

    def __init__(self, chip: Chip, setup: DeviceSetup) -> None:
        self._chip, self._setup = chip, setup
        self._rated_mhz = setup.device.rated_mhz
        self._core_counts = setup.device.cube_cores, setup.device.vector_cores
        self._cores = ("cube", "vector") if chip.has_separate_cores else ("unified",)
        self._metrics = [
            [
                metric
                for metric in chip.events.select_metrics(events)
                if metric.core_type in (None, core) or core == "unified"
            ]
            for core, events in zip(self._cores, setup.events, strict=False)
        ]
        self._pipes = {metric.name: metric for metric in self._metrics[0] if metric.kind == "pipe"}
        self._infix = "_exe" if _EXECUTE_EVENT in setup.events[0] else ""
        self._has_utilization = "mac" in self._pipes and not self._infix

    @property
    def unknown_events(self) -> list[str]:
        """The hexadecimal ids of the configured events that no known metric uses."""
        names = {metric.name for metrics in self._metrics for metric in metrics}
        configured_events = dict.fromkeys(event for events in self._setup.events for event in events)
        return [f"0x{event:x}" for event in configured_events if f"r{event:x}" in names]

    @property
    def columns(self) -> list[str]:
        empty, counts = np.zeros((2, 0)), np.zeros((2, self._chip.counter_count, 0))
        sums = CounterSums(np.zeros(0, np.int64), np.zeros(0, np.int64), empty, empty, counts)
        return list(self.format_cells(sums, ExecutionSizes(), empty[0]))

    def clear_unknown_blocks(self, sums: CounterSums, execution_sizes: ExecutionSizes) -> CounterSums:
        """Zero a mix kernel's secondary core sums if their block count is unknown, as the vendor does."""
        if self._chip.has_sub_tasks:
            rows = np.flatnonzero((execution_sizes.mix_blocks == 0) & (sums.cycles != 0).all(axis=0))
            other = 1 - sums.primary_core[rows]
            sums.cycles[other, rows] = sums.counts[other, :, rows] = 0
        return sums

    def is_impossible(self, sums: CounterSums, execution_sizes: ExecutionSizes) -> Mask:
        """Return which rows have over twice the cycles available in their duration. Real chips write such records."""
        cycles_per_core = (execution_sizes.duration_ns + _GRACE_NS) * (self._rated_mhz / 1000)
        impossible = np.zeros(len(execution_sizes), np.bool_)
        for index, cores in enumerate(self._core_counts):
            blocks = np.where(sums.primary_core == index, execution_sizes.blocks, execution_sizes.mix_blocks)
            max_cycles = 2 * np.where((blocks > 0) & (blocks < cores), blocks, cores) * cycles_per_core
            impossible |= (sums.cycles[index] > max_cycles) & (max_cycles > 0)
        return impossible

    def compute_counters(self, sums: CounterSums, execution_sizes: ExecutionSizes, is_valid: Mask) -> Counters:
        """Return the numerator and denominator of each metric. Both are 0 in rows where `is_valid` is false."""
        if not is_valid[sums.primary_core >= 0].all():
            sums = sums._replace(cycles=sums.cycles * is_valid, counts=sums.counts * is_valid)
        counters = {}
        for index, core in enumerate(self._cores):
            cycles, events = sums.cycles[index], self._setup.events[index]
            for metric in self._metrics[index]:
                if metric.kind == "pipe":
                    busy = self._sum_events(sums, index, metric.events)
                    counters[CounterKey("pipe", core, metric.name)] = (busy, cycles)
                elif metric.kind == "bandwidth" and self._rated_mhz:
                    scaled_bytes = self._sum_events(sums, index, metric.events) * (self._rated_mhz * 1e6)
                    path = metric.name.replace("/", "_")
                    counters[CounterKey("bandwidth", core, path)] = (scaled_bytes, cycles)
            for cache, hits, requests in self._chip.events.hit_rates:
                if {*hits, *requests} <= set(events):
                    counters[CounterKey("cache_hit", core, cache)] = (
                        np.maximum(self._sum_events(sums, index, hits), 0),
                        self._sum_events(sums, index, requests),
                    )
        if self._has_utilization:
            used, available = self._compute_cube_cycles(sums, execution_sizes)
            counter_key = CounterKey("cube_utilization", self._cores[0])
            counters[counter_key] = (used * (available > 0), np.rint(available) * is_valid)
        return counters

    def format_cells(self, sums: CounterSums, execution_sizes: ExecutionSizes, mhz: Floats) -> dict[str, list[str]]:
        """Return the counter columns as text. `mhz` is the core frequency at the end of each row."""
        missing_rows = np.flatnonzero(sums.primary_core < 0).tolist()
        cells = {}
        for column, values, digits in self._compute_columns(sums, execution_sizes, mhz):
            cells[column] = texts = list(map(f"{{:.{digits}f}}".format, values.tolist()))
            # The vendor's two analysers round an exact half differently, so it stays unrounded.
            for row in np.flatnonzero(np.abs(values * 1000 % 1 - 0.5) < 1e-9).tolist():
                texts[row] = f"{values[row]:.4f}"
            for row in missing_rows:
                texts[row] = NOT_AVAILABLE
        return cells

    def _compute_columns(
        self, sums: CounterSums, execution_sizes: ExecutionSizes, mhz: Floats
    ) -> Iterator[tuple[str, Floats, int]]:
        """Yield `(name, values, decimal places)` for each of the vendor's counter columns, at the core frequency
        `mhz`.
        """
        for index, core in enumerate(self._cores):
            prefix = {"cube": "aic_", "vector": "aiv_", "unified": ""}[core]
            core_time = self._compute_core_time(sums, execution_sizes, index, mhz)
            yield "aiv_time(us)" if index else "aicore_time(us)", core_time, 3
            yield f"{prefix}total_cycles", sums.cycles[index], 0
            for metric in self._metrics[index]:
                for name, values in self._compute_metric_columns(metric, sums, index, core_time):
                    yield prefix + name, values, 0 if metric.kind == "count" else 3
        if not self._chip.has_separate_cores and {"mte2", "mac", "vec"} <= self._pipes.keys():
            mte2, mac, vec = (self._compute_rounded_ratio(sums, name) for name in ("mte2", "mac", "vec"))
            yield "memory_bound", _divide_or_zero(mte2, np.maximum(mac, vec)), 3
        if self._has_utilization:
            yield _CUBE_UTILIZATION, 100 * _divide_or_zero(*self._compute_cube_cycles(sums, execution_sizes)), 3

    def _compute_metric_columns(
        self, metric: PmuMetric, sums: CounterSums, index: int, core_time: Floats
    ) -> Iterator[tuple[str, Floats]]:
        """Yield `(name, values)` for the vendor's columns of `metric` on core type `index`. `core_time` is in
        microseconds.
        """
        count = self._sum_events(sums, index, metric.events)
        denominator = self._sum_events(sums, index, metric.denominator) if metric.denominator else sums.cycles[index]
        if metric.kind == "pipe":
            yield f"{metric.name}{self._infix}_time(us)", _divide_or_zero(count, denominator) * core_time
            yield f"{metric.name}{self._infix}_ratio", _divide_or_zero(count, denominator)
        elif metric.kind == "bandwidth":
            path, _, unit = metric.name.partition("/")
            name = f"{path}_bw_{unit}(GB/s)" if unit else f"{path}_bw(GB/s)"
            yield name, _divide_or_zero(count, denominator) * (self._rated_mhz * 1e6 / 2**30)
        else:
            yield metric.name, _divide_or_zero(count, denominator) if metric.kind == "ratio" else count

    def _compute_core_time(self, sums: CounterSums, execution_sizes: ExecutionSizes, index: int, mhz: Floats) -> Floats:
        """Return each execution's time on core type `index` in microseconds: as recorded, or from cycles, blocks and
        `mhz`.
        """
        if self._chip.counters_have_core_time:
            elapsed: Floats = sums.elapsed[index] / self._setup.clock.mhz
            return elapsed
        blocks = np.where(sums.primary_core == index, execution_sizes.blocks, execution_sizes.mix_blocks)
        wave_count = np.ceil(blocks / max(self._core_counts[index], 1))
        return _divide_or_zero(sums.cycles[index] * wave_count, mhz * blocks)

    def _compute_cube_cycles(self, sums: CounterSums, execution_sizes: ExecutionSizes) -> tuple[Floats, Floats]:
        """Return the used and the available cube cycles of each row."""
        used = sums.cycles[0]
        if not self._chip.has_separate_cores:  # A unified core also runs kernels that do not use the cube unit.
            used = used * (self._compute_rounded_ratio(sums, "mac") > 0)
        per_ns = self._rated_mhz * self._core_counts[0] / 1000
        return used, execution_sizes.duration_ns.astype(np.float64) * per_ns

    def _compute_rounded_ratio(self, sums: CounterSums, pipe: str) -> Floats:
        return np.round(_divide_or_zero(self._sum_events(sums, 0, self._pipes[pipe].events), sums.cycles[0]), 3)

    def _sum_events(self, sums: CounterSums, index: int, weights: Weights) -> Floats:
        """Return the sum of the event counts on core type `index`, each multiplied by its entry in `weights`."""
        events = self._setup.events[index]
        terms = [(sums.counts[index, events.index(e)], w) for e, w in weights.items() if w]
        first, *others = (count if weight == 1 else count * weight for count, weight in terms)
        total: Floats = sum(others, first)
        return total
