"""One side of a comparison: the durations of each kernel on each shape."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.collectives.recorder import CollectiveRecorder
from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.consumer import MergeableConsumer
from proftail.aggregation.core.counters import sum_counters
from proftail.aggregation.core.groupby import GroupedSums, SumAccumulator
from proftail.aggregation.core.kernel_statistics import KernelStatistics, regroup_sums
from proftail.aggregation.core.label_index import KernelGroups
from proftail.aggregation.core.names import KernelName, KernelNameNormalizer, NamedOps
from proftail.aggregation.core.run_analyzer import RunAnalyzer, StepRow, find_step_numbers
from proftail.aggregation.core.sketch import DurationSketch
from proftail.aggregation.offline.comparison.environment import ProfileEnvironment
from proftail.aggregation.offline.comparison.replacements import Calls
from proftail.aggregation.offline.comparison.step_times import StepTimes
from proftail.common.arrays import find_run_starts, get_run_lengths, sum_by_group
from proftail.parsers.batch import UNKNOWN, Batch, ExecutionKind, Floats, Ints, Op
from proftail.parsers.roles import KernelRole

_SKETCH = DurationSketch(math.exp(0.01), 13)


class KernelMatcher:
    """Decides under which name a call is compared. `renames` maps BEFORE's names to AFTER's."""

    def __init__(self, namer: KernelNameNormalizer, by_op_type: bool, renames: Mapping[str, str]) -> None:
        self.namer = namer
        # A new name maps to itself, so that it too may be a raw name.
        self._renames = {new: new for new in renames.values()} | dict(renames)
        self._by_op_type = by_op_type

    def list_aliases(self, op: Op, name: KernelName) -> tuple[str, ...]:
        """Return the names by which a user may refer to `op`, as in `report`. The first is its default comparison
        name.
        """
        return (name.op_type,) if self._by_op_type else (name.kernel, op.name, f"{name.kernel} ({name.task_type})")

    def resolve_name(self, aliases: tuple[str, ...]) -> str:
        """Return the comparison name: the new name of the first renamed alias, or else the first alias."""
        return next((self._renames[old] for old in aliases if old in self._renames), aliases[0])

    def select_renamed(self, aliases: Iterable[str]) -> set[str]:
        """Return those of `aliases` that occur in a rename, on either side."""
        return self._renames.keys() & aliases


class ComparisonProfile(MergeableConsumer):
    """One side of a comparison. Both sides must share `groups`, so that equal calls have equal group numbers.

    The first `warm_up_calls` calls of each group, on each device of each run, are left out of `statistics`.
    """

    def __init__(
        self, matcher: KernelMatcher, groups: KernelGroups[str], warm_up_calls: int = 0, step_kernel: str = ""
    ) -> None:
        self.matcher = matcher
        self.groups = groups
        self.statistics = KernelStatistics(_SKETCH)  # Its `min` and `max` are block counts.
        self.skipped = SumAccumulator("calls")
        self.all_calls = SumAccumulator("calls", "time")  # Including the skipped ones.
        self.step_calls: StepCallTotals | None = None  # Set by a second pass, if calls lie outside the steps.
        self.step_times = StepTimes()
        self.environment = ProfileEnvironment()
        self.collectives = CollectiveRecorder()
        self.marked_step_count = 0  # The number of marked steps.
        self.names: set[str] = set()  # The names under which its kernels are compared.
        self.renamed: set[str] = set()
        self.waiting: set[str] = set()  # The names whose time includes waiting for peers.
        self._analyzer = RunAnalyzer(matcher.namer, step_kernel)
        self._names_by_key: dict[int, str] = {}
        self._warm_up_calls = warm_up_calls
        self._origin = RunOrigin("", "")
        self._run_calls: dict[int, SumAccumulator] = {}  # By device id: each group's calls in the current run.

    def create_partial(self, origin: RunOrigin) -> ComparisonProfile:
        return ComparisonProfile(
            self.matcher, KernelGroups(by_shape=True), self._warm_up_calls, self._analyzer.step_kernel
        )

    def merge_partial(self, partial: ComparisonProfile) -> None:
        """Add the results of `partial`, a profile of other runs, mapping its groups to this one's."""
        group_mapping = self.groups.merge_groups(partial.groups)
        self.statistics.merge_partial(partial.statistics, group_mapping)
        self.skipped.add_table(regroup_sums(partial.skipped.get_total(), group_mapping))
        self.all_calls.add_table(regroup_sums(partial.all_calls.get_total(), group_mapping))
        self.step_times.merge_partial(partial.step_times)
        self.environment.merge_partial(partial.environment)
        self.collectives.merge_partial(partial.collectives)
        self.marked_step_count += partial.marked_step_count
        self.names |= partial.names
        self.renamed |= partial.renamed
        self.waiting |= partial.waiting
        self._names_by_key |= partial._names_by_key

    def start_run(self, origin: RunOrigin) -> None:
        self._origin = origin

    def add_batch(self, batch: Batch) -> None:
        """Add `batch` to the durations by kernel and shape, the step times, the collectives and the environment.
        Warm-up calls are left out of `statistics`.
        """
        named, kinds, rows, intervals = analyzed = self._analyzer.add_batch(batch)
        self.collectives.add_batch(batch, analyzed)
        self.step_times.add_intervals(self._origin.path, batch.device.id, intervals)
        self.environment.add_batch(batch)
        self.marked_step_count += int(np.count_nonzero(kinds == int(ExecutionKind.STEP)))
        if not len(rows):
            return
        groups, group_index = self.groups.assign_rows(batch, rows, self._record_names(named), named.index[rows])
        self.all_calls.add_table(_sum_durations(groups, group_index, batch.duration_ns[rows]))
        if self._warm_up_calls:
            kept = self._skip_warm_up(batch, rows, groups[group_index])
            rows = rows[kept]
            groups, group_index = np.unique(groups[group_index[kept]], return_inverse=True)
        counter_sums = sum_counters(batch, rows, group_index, len(groups))
        self.statistics.add_calls(groups, group_index, batch.duration_ns[rows], batch.blocks[rows], counter_sums)

    def finish_run(self) -> None:
        analyses = self._analyzer.finish_run()
        self.step_times.finish_run(self._origin.path, analyses)
        self.collectives.finish_run(self._origin, analyses)
        self._run_calls.clear()

    @property
    def has_calls_outside_steps(self) -> bool:
        in_steps = sum(step.kernel_calls or 0 for step in self.step_times.steps)
        return in_steps != int(self.all_calls.get_total()["calls"].sum())

    def get_sums_in_steps(self) -> GroupedSums:
        """Return `calls` and `time` by group, for the calls that start inside a step."""
        return (self.step_calls.sums if self.step_calls else self.all_calls).get_total()

    def count_calls_by_name(self) -> Counter[str]:
        names, groups = self.groups.list_labels(), self.groups.list_groups()
        sums, calls_by_name = self.all_calls.get_total(), Counter[str]()
        for group, calls in zip(sums["key"].tolist(), sums["calls"].tolist(), strict=True):
            calls_by_name[names[groups[group][0]]] += calls
        return calls_by_name

    def list_sequences(self) -> list[Calls]:
        return self.step_times.list_sequences(self._names_by_key)

    @property
    def measured_ns(self) -> int:
        """The time of the calls that were not skipped."""
        return int(self.statistics.get_sums()["time"].sum())

    def compute_total_ns(self) -> float:
        """Return the time of all kernels, with warm-up calls counted at the mean of the later ones."""
        sums = self.statistics.get_sums()
        skipped = groupby.lookup_values(self.skipped.get_total(), "calls", sums["key"], 0)
        return float(np.sum(sums["time"] * (1 + skipped / sums["calls"])).round())

    def _record_names(self, named: NamedOps) -> list[str]:
        """Return the comparison name of each op, and add those to the sets of names."""
        aliases = list(map(self.matcher.list_aliases, named.ops, named.names, strict=True))
        self.renamed |= self.matcher.select_renamed(chain.from_iterable(aliases))
        names = list(map(self.matcher.resolve_name, aliases))
        self.names.update(names)
        self.waiting.update(compress(names, (named.roles == int(KernelRole.WAITING)).tolist()))
        self._names_by_key.update(zip(named.keys.tolist(), names, strict=True))
        return names

    def _skip_warm_up(self, batch: Batch, rows: Ints, group: Ints) -> Ints:
        """Count the warm-up calls among `rows`, and return the indexes into `rows` of the others."""
        order = np.lexsort((batch.start_ns[rows], group))
        keys = group[order].astype(np.uint64)
        starts = find_run_starts(keys)
        calls = get_run_lengths(starts, len(keys))
        run_calls = self._run_calls.setdefault(batch.device.id, SumAccumulator("calls"))
        earlier_calls = groupby.lookup_values(run_calls.get_total(), "calls", keys[starts], 0)
        run_calls.add_table({"key": keys[starts], "calls": calls})
        skipped_calls = np.clip(self._warm_up_calls - earlier_calls, 0, calls)
        self.skipped.add_table({"key": keys[starts], "calls": skipped_calls})
        return order[np.arange(len(keys)) >= np.repeat(starts + skipped_calls, calls)]


class StepCallTotals(MergeableConsumer):
    """Sums the kernel calls that start inside a step. It is a second pass, since steps are known only at the end."""

    def __init__(
        self, matcher: KernelMatcher, groups: KernelGroups[str], steps_by_run: Mapping[str, Mapping[int, list[StepRow]]]
    ) -> None:
        self.sums = SumAccumulator("calls", "time")
        self._matcher, self._groups, self._steps_by_run = matcher, groups, steps_by_run
        self._run_path = ""

    def create_partial(self, origin: RunOrigin) -> StepCallTotals:
        steps_by_run = {origin.path: self._steps_by_run.get(origin.path, {})}
        return StepCallTotals(self._matcher, KernelGroups(by_shape=True), steps_by_run)

    def merge_partial(self, partial: StepCallTotals) -> None:
        self.sums.add_table(regroup_sums(partial.sums.get_total(), self._groups.merge_groups(partial._groups)))

    def start_run(self, origin: RunOrigin) -> None:
        self._run_path = origin.path

    def add_batch(self, batch: Batch) -> None:
        """Add to `sums` the durations of the kernels of `batch` that start inside a step."""
        named = self._matcher.namer.normalize_batch(batch)
        steps = self._steps_by_run.get(self._run_path, {}).get(batch.device.id, [])
        is_kernel = named.kinds[named.index] == int(ExecutionKind.KERNEL)
        if len(rows := np.flatnonzero(is_kernel & (find_step_numbers(steps, batch.start_ns) != UNKNOWN))):
            aliases = map(self._matcher.list_aliases, named.ops, named.names, strict=True)
            names = list(map(self._matcher.resolve_name, aliases))
            groups, group_index = self._groups.assign_rows(batch, rows, names, named.index[rows])
            self.sums.add_table(_sum_durations(groups, group_index, batch.duration_ns[rows]))


def _sum_durations(groups: Ints, group_index: Ints, duration_ns: Ints) -> GroupedSums:
    calls, time = np.bincount(group_index, minlength=len(groups)), sum_by_group(group_index, duration_ns, len(groups))
    return groupby.sum_by_key({"key": groups.astype(np.uint64), "calls": calls, "time": time})


class DurationDistributions:
    """The duration distributions of `groups`, which must ascend and all have calls. Times are nanoseconds."""

    def __init__(self, cells: GroupedSums, groups: Ints) -> None:
        cells = groupby.select_rows(cells, np.isin(cells["key"] >> _SKETCH.bits, groups.astype(np.uint64)))
        cells["time"] = np.maximum(cells["time"], cells["calls"])  # Ratios need durations of at least 1 ns.
        self._cells, self._groups, starts = cells, groups, _SKETCH.find_groups(cells)[1]
        self._edges = np.append(starts, groupby.count_rows(cells))
        self._cell_calls: Ints = cells["calls"]
        self._durations: Floats = cells["time"] / cells["calls"]
        self.calls: Ints = np.add.reduceat(cells["calls"], starts)
        self.total: Floats = np.add.reduceat(cells["time"], starts).astype(np.float64)
        self.mean: Floats = self.total / self.calls
        residuals = self._durations - np.repeat(self.mean, np.diff(self._edges))
        squares = np.add.reduceat(self._cell_calls * residuals**2, starts)
        self.deviation: Floats = np.sqrt(squares / self.calls)

    def compute_quantiles(self, percents: Sequence[int]) -> Floats:
        """Return the nearest-rank durations, with a row for each group and a column for each of `percents`."""
        return self._durations[_SKETCH.find_quantile_cells(self._cells, self._groups, percents).T]

    def get_group_cells(self, index: int) -> tuple[Floats, Ints]:
        """Return the ascending durations of the group at `index`, and the call count of each."""
        cells = slice(self._edges[index], self._edges[index + 1])
        return self._durations[cells], self._cell_calls[cells]
