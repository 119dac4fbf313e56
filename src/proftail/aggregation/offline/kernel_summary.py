"""Calls, latencies and counters of each kernel and collective, ranked by their time."""

import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from proftail.aggregation.core import counters, groupby
from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.consumer import MergeableConsumer
from proftail.aggregation.core.counters import BoundingUnit
from proftail.aggregation.core.kernel_statistics import KernelStatistics
from proftail.aggregation.core.label_index import KernelGroups
from proftail.aggregation.core.names import KernelName, KernelNameNormalizer, NamedOps
from proftail.aggregation.core.run_analyzer import RunAnalyzer
from proftail.aggregation.core.sketch import LATENCY_SKETCH
from proftail.aggregation.offline.bottlenecks import BottleneckAnalyzer
from proftail.aggregation.offline.devices import DeviceSummary
from proftail.aggregation.offline.graph_gaps import GraphGapFinder
from proftail.aggregation.offline.ranks.summary import RankSummary
from proftail.aggregation.offline.step_filter import StepsByDevice, filter_batch_by_steps, filter_calls_by_steps
from proftail.aggregation.offline.throughput import ThroughputCalculator
from proftail.parsers.batch import Batch, CounterKey, ExecutionKind, Floats, Ints
from proftail.parsers.host_calls import HostCalls
from proftail.parsers.roles import KernelRole

MAX_EXACT_CALLS = 100_000  # Quantiles are exact up to this many calls, and within 1% beyond.

Grouping = Literal["kernel", "op-type", "shape", "run"]


class KernelSummaryRow(NamedTuple):
    """The statistics of one group of executions. Values that the input lacks are None or omitted."""

    name: KernelName  # Grouped by op type, it has no `kernel`, and no task type but AI_CPU.
    detail: str  # The tensors of a shape, the path of a run, or the communicator of a collective.
    calls: int
    time_ns: int
    min_ns: int
    p50_ns: int
    p99_ns: int
    max_ns: int
    payload_bytes: int  # Of a collective.
    flops_per_second: float | None
    cube_utilization: float | None
    memory_bound: float | None
    bound: BoundingUnit
    measures: dict[CounterKey, float]
    bytes_per_second: float | None = None  # Of its input and output tensors.
    peak_ratio: float | None = None  # Of `flops_per_second`.
    role: KernelRole = KernelRole.STEADY
    group_name: str = ""  # Of a collective.


class KernelRanking(NamedTuple):
    """The top groups by time."""

    rows: list[KernelSummaryRow]  # Costliest first.
    group_count: int  # The number of groups that passed the filter, before the `top` limit.
    time_ns: int  # Of all groups, filtered or not.


class ProfileSummary(MergeableConsumer):
    """The totals that `report` prints. Memory grows with the groups and steps, not with the calls.

    With `selected_steps`, which is keyed by run path, only those steps count.
    """

    NEEDS_TRANSFERS = True

    def __init__(
        self,
        namer: KernelNameNormalizer,
        grouping: Grouping = "kernel",
        step_kernel: str = "",
        selected_steps: Mapping[str, StepsByDevice] | None = None,
    ) -> None:
        self.grouping = grouping
        self.devices = DeviceSummary(by_run=grouping == "run")
        self.bottlenecks = BottleneckAnalyzer()
        self.ranks = RankSummary()
        self.graph_gaps = GraphGapFinder()
        self.group_names: dict[str, str] = {}  # The framework's name of each communicator.
        self._analyzer = RunAnalyzer(namer, step_kernel)
        self._selected_steps = selected_steps
        self._origin = RunOrigin("", "")
        self._throughput = ThroughputCalculator()
        self._kernels = _LatencyTable(by_shape=grouping == "shape")
        self._collectives = _LatencyTable(by_shape=False)

    def create_partial(self, origin: RunOrigin) -> ProfileSummary:
        steps = None if self._selected_steps is None else {origin.path: self._selected_steps.get(origin.path, {})}
        partial = ProfileSummary(self._analyzer.namer, self.grouping, self._analyzer.step_kernel, steps)
        partial._throughput = self._throughput  # Shares the cache within this process.
        return partial

    def merge_partial(self, partial: ProfileSummary) -> None:
        """Add the results of `partial`, a summary of other runs."""
        self.devices.merge_partial(partial.devices)
        self.bottlenecks.merge_partial(partial.bottlenecks)
        self.ranks.merge_partial(partial.ranks)
        self.graph_gaps.merge_partial(partial.graph_gaps)
        self.group_names |= partial.group_names
        self._kernels.merge_partial(partial._kernels)
        self._collectives.merge_partial(partial._collectives)

    def start_run(self, origin: RunOrigin) -> None:
        self._origin = origin

    def add_batch(self, batch: Batch) -> None:
        """Filter `batch` by the selected steps, and add it to every table and analyzer of the report."""
        if (steps := self._get_run_steps()) is not None:
            batch = filter_batch_by_steps(batch, steps)
        analyzed = self._analyzer.add_batch(batch)
        self.group_names.update(batch.device.group_names)
        self.devices.add_batch(batch, analyzed)
        self.ranks.add_batch(batch, analyzed)
        self.graph_gaps.add_batch(batch, analyzed)
        self.bottlenecks.add_batch(batch, analyzed.named, analyzed.kernel_rows)
        self.bottlenecks.add_intervals(batch.device.id, analyzed.intervals)
        if len(analyzed.kernel_rows):
            self._add_kernels(batch, analyzed.kernel_rows, analyzed.named)
        if len(rows := np.flatnonzero(analyzed.kinds == int(ExecutionKind.COLLECTIVE))):
            self._add_collectives(batch, rows, analyzed.named)

    def add_host_calls(self, calls: HostCalls) -> None:
        steps = self._get_run_steps()
        self.bottlenecks.add_host_calls(calls if steps is None else filter_calls_by_steps(calls, steps))

    def finish_run(self) -> None:
        analyses = self._analyzer.finish_run()
        self.ranks.finish_run(self._origin, analyses, self.devices.get_run_cells())
        self.devices.finish_run(self._origin, analyses, self._get_run_steps())
        for device_id, analysis in analyses.items():
            self.bottlenecks.add_intervals(device_id, analysis.intervals)
        self.bottlenecks.finish_run()

    def rank_kernels(self, top: int | None, is_selected: Callable[[KernelName], bool]) -> KernelRanking:
        return self._kernels.rank_groups(top, is_selected)

    def rank_collectives(self, top: int | None, is_selected: Callable[[KernelName], bool]) -> KernelRanking:
        ranking = self._collectives.rank_groups(top, is_selected)
        rows = [row._replace(group_name=self.group_names.get(row.detail, "")) for row in ranking.rows]
        return ranking._replace(rows=rows)

    def _get_run_steps(self) -> StepsByDevice | None:
        return None if self._selected_steps is None else self._selected_steps.get(self._origin.path, {})

    def _add_kernels(self, batch: Batch, rows: Ints, named: NamedOps) -> None:
        """Add the durations, counters and throughput of the kernels at `rows` to their groups, as set by `grouping`."""
        names, op, duration_ns = named.names, named.index[rows], batch.duration_ns[rows]
        if self.grouping == "op-type":
            names = [KernelName("", n.op_type, "AI_CPU" * (n.task_type == "AI_CPU")) for n in names]
        run_path = self._origin.path if self.grouping == "run" else ""
        groups, group_index = self._kernels.groups.assign_rows(batch, rows, [(name, run_path) for name in names], op)
        sums = counters.sum_counters(batch, rows, group_index, len(groups))
        sums |= self._throughput.compute_sums(batch, rows, names, op, group_index, len(groups))
        sums["role"] = np.zeros(len(groups), np.int64)
        if named.roles.any():
            np.maximum.at(sums["role"], group_index, named.roles[op])
        self._kernels.statistics.add_calls(groups, group_index, duration_ns, duration_ns, sums)

    def _add_collectives(self, batch: Batch, rows: Ints, named: NamedOps) -> None:
        """Add the durations and payload of the collectives at `rows` to their groups, by op type and communicator."""
        ops, op = np.unique(named.index[rows], return_inverse=True)
        descriptions = ((named.names[index].op_type, named.ops[index].group) for index in ops.tolist())
        labels = [(KernelName(op_type, op_type, ""), communicator) for op_type, communicator in descriptions]
        groups, group_index = self._collectives.groups.assign_rows(batch, rows, labels, op)
        duration_ns, payload = batch.duration_ns[rows], {"bytes": np.bincount(group_index, batch.bytes_in[rows])}
        self._collectives.statistics.add_calls(groups, group_index, duration_ns, duration_ns, payload)


class _LatencyTable:
    """Statistics by label, which is a name and a `KernelSummaryRow.detail`."""

    def __init__(self, by_shape: bool) -> None:
        self.groups: KernelGroups[tuple[KernelName, str]] = KernelGroups(by_shape)
        self.statistics = KernelStatistics(LATENCY_SKETCH, MAX_EXACT_CALLS)

    def merge_partial(self, other: _LatencyTable) -> None:
        self.statistics.merge_partial(other.statistics, self.groups.merge_groups(other.groups))

    def rank_groups(self, top: int | None, is_selected: Callable[[KernelName], bool]) -> KernelRanking:
        """Return the `top` costliest groups whose name satisfies `is_selected`."""
        names = self.groups.list_labels()
        labels = [(names[index][0], shapes or names[index][1]) for index, shapes in self.groups.list_groups()]
        total = self.statistics.get_sums()  # Every group has calls, so its number is its row.
        times = total["time"].tolist()
        order = [group for group, (name, _) in enumerate(labels) if is_selected(name)]
        order.sort(key=lambda group: (-times[group], labels[group]))
        top_groups = np.array(order[:top], np.int64)
        sums, size = groupby.select_rows(total, top_groups), len(top_groups)
        p50, p99 = (
            np.clip(quantiles, sums["min"], sums["max"]).round().astype(np.int64)
            for quantiles in self.statistics.compute_quantiles(top_groups, (50, 99))
        )
        zeros = np.zeros(size)
        flops, bytes_per_ns, peak_ratio = (
            counters.divide_or_nan(sums.get(name, zeros), sums.get(f"{name}_base", zeros))
            for name in ("flops", "moved", "peaked")
        )
        counter_values = counters.compute_counter_values(sums)
        measures = {measure: _round_finite(values) for measure, values in counter_values.items()}
        columns = zip(
            *(c.tolist() for c in (sums["calls"], sums["time"], sums["min"], p50, p99, sums["max"])),
            map(int, sums.get("bytes", zeros)),
            _round_finite(flops * 1e9),
            (share or None for share in _round_finite(counters.compute_cube_utilization(counter_values, size))),
            _round_finite(counters.compute_memory_bound(counter_values, size)),
            counters.find_bounding_units(counter_values, size),
            ({m: value for m, values in measures.items() if (value := values[row]) is not None} for row in range(size)),
            _round_finite(bytes_per_ns * 1e9),
            _round_finite(peak_ratio),
            (KernelRole(int(role)) for role in sums.get("role", zeros)),
            strict=True,
        )
        rows = [KernelSummaryRow(*labels[g], *row) for g, row in zip(order, columns, strict=False)]
        return KernelRanking(rows, len(order), sum(times))


def _round_finite(values: Floats) -> list[float | None]:
    """Return `values` with None for the non-finite ones, rounded to nine digits to hide the order of summation."""
    return [float(f"{value:.9g}") if math.isfinite(value) else None for value in values.tolist()]
