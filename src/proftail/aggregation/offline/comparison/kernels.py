"""Compares each kernel between two profiles, on the shapes that both ran."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from proftail.aggregation.core import counters, groupby
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.offline.comparison.distribution_shift import DistributionShift
from proftail.aggregation.offline.comparison.profile import ComparisonProfile, DurationDistributions
from proftail.aggregation.offline.comparison.significance import MIN_CALLS, PairedDistributions
from proftail.parsers.batch import CounterKey, Floats, Ints, Mask

ChangeVerdict = Literal[
    "regression",  # Significantly over the threshold, and at least the minimum impact.
    "slower",  # Significantly over the threshold, but below the minimum impact.
    "faster",
    "unchanged",
    "unclear",  # Past the threshold, but noise or its `confounder` could explain that.
    "remixed",  # It has no recorded shapes, and its durations indicate another mix of shapes.
    "unmatched",  # On both sides, with no shape in common.
    "new",
    "vanished",
]

_REMIXED_JOB_SHARE = 0.2
_MIN_COUNTER_DELTA = 0.02  # The minimum change of a counter that is reported.


class KernelThresholds(NamedTuple):
    """The thresholds for a kernel regression, as fractions."""

    threshold: float = 0.1  # The maximum relative slowdown of a kernel.
    min_impact: float = 0.005  # The share of AFTER's kernel time that a regression must cost.


class CounterChange(NamedTuple):
    """A hardware counter's value on each side."""

    counter_key: CounterKey
    values: tuple[float, float]  # Before and after.


class ShapeChange(NamedTuple):
    """The change of one kernel on one set of tensor shapes."""

    shapes: str
    ratio: float
    delta_ns: float
    before_ns: float  # The mean of one call.
    after_ns: float


@dataclass
class KernelSideTotals:
    """The totals of one kernel on one side. Matched calls are those of shapes that both sides ran."""

    calls: int
    time_ns: int
    matched_calls: int
    matched_ns: int
    unmatched_shape_count: int  # The number of shapes that only this side ran.


@dataclass
class KernelChange:
    """The comparison of one kernel."""

    name: str
    before: KernelSideTotals
    after: KernelSideTotals
    has_shapes: bool
    verdict: ChangeVerdict
    ratio: float | None = None  # The time of its matched calls, divided by their time at BEFORE's latency.
    margin: float | None = None  # The factor by which noise could move `ratio`.
    delta_ns: float = 0.0  # Negative for a speedup.
    baseline_ns: float = 0.0  # The time of AFTER's matched calls at BEFORE's mean for each shape.
    mix_ratio: float | None = None  # The ratio of its mean durations that is due to the shape mix alone.
    blocks: tuple[str, str] | None = None  # The block counts of the costliest shape for which they changed.
    counter: CounterChange | None = None
    # The shapes that changed significantly, if it has several.
    shapes: list[ShapeChange] = field(default_factory=list)
    # "shapes": its longest calls may have had larger, unrecorded shapes. "waits": it waits for peers.
    confounder: Literal["", "shapes", "waits"] = ""

    @property
    def has_too_few_calls(self) -> bool:
        """Whether it appears slower, but has too few calls for a verdict."""
        calls = min(self.before.matched_calls, self.after.matched_calls)
        return self.verdict == "unclear" and self.delta_ns > 0 and calls < MIN_CALLS

    @property
    def is_compared(self) -> bool:
        return not self.has_too_few_calls and self.confounder != "shapes"


def compare_kernels(
    before: ComparisonProfile, after: ComparisonProfile, thresholds: KernelThresholds, replaced: Container[str] = ()
) -> list[KernelChange]:
    """Return the change of every kernel of either side, by descending absolute time delta.

    `replaced` names the kernels of which a new kernel took over some calls.
    """
    names, labels = before.groups.list_labels(), before.groups.list_groups()
    kernel = np.array([name for name, _ in labels], np.int64)
    shapeless = _find_shapeless_kernels(before, labels, len(names)) | _find_shapeless_kernels(after, labels, len(names))
    # If either side lacks a kernel's shapes, all its calls are one group on both sides.
    first_group = np.unique(kernel, return_index=True)[1]
    target = np.where(shapeless[kernel], first_group[kernel], np.arange(len(labels)))
    (old, old_cells), (new, new_cells) = (
        before.statistics.regroup_tables(target),
        after.statistics.regroup_tables(target),
    )
    shared = np.intersect1d(old["key"], new["key"]).astype(np.int64)

    side_totals = (_sum_by_kernel(sums, kernel, shared, len(names)) for sums in (old, new))
    changes = [
        KernelChange(
            name, before_totals, after_totals, not is_shapeless, _classify_unmatched(before_totals, after_totals)
        )
        for name, before_totals, after_totals, is_shapeless in zip(names, *side_totals, shapeless.tolist(), strict=True)
    ]
    if len(shared):
        kernels, parent = np.unique(kernel[shared], return_inverse=True)
        matched = [changes[number] for number in kernels.tolist()]
        paired = PairedDistributions(DurationDistributions(old_cells, shared), DurationDistributions(new_cells, shared))
        min_impact_ns = thresholds.min_impact * float(new["time"].sum())
        _assign_verdicts(matched, parent, paired, thresholds.threshold, min_impact_ns)
        _withdraw_confounded_verdicts(matched, replaced, before.waiting | after.waiting)
        _set_mix_ratios(matched, parent, paired)
        texts = [labels[group][1] for group in shared.tolist()]
        _set_shape_changes(matched, parent, paired, texts, thresholds.threshold, min_impact_ns)
        old, new = (groupby.select_rows(t, np.isin(t["key"].astype(np.int64), shared)) for t in (old, new))
        _set_block_changes(matched, parent, old, new)
        _set_counter_changes(matched, parent, old, new)
    used = [change for change in changes if change.before.calls or change.after.calls]
    return sorted(used, key=lambda change: (-round(abs(change.delta_ns)), change.name))


def _find_shapeless_kernels(profile: ComparisonProfile, labels: list[tuple[int, str]], kernel_count: int) -> Mask:
    """Return, for each kernel, whether most of its time is in calls without recorded tensors."""
    sums = profile.statistics.get_sums()
    group_labels = [labels[group] for group in sums["key"].tolist()]
    kernel = np.array([name for name, _ in group_labels], np.int64)
    vote = np.array([-1 if text else 1 for _, text in group_labels]) * (sums["time"] + 1)
    return np.bincount(kernel, vote, kernel_count) > 0


def _sum_by_kernel(sums: GroupedSums, kernel: Ints, shared: Ints, kernel_count: int) -> list[KernelSideTotals]:
    """Return the totals of each kernel. `kernel` maps a group to its kernel, and `shared` lists the groups of both
    sides.
    """
    groups = sums["key"].astype(np.int64)
    matched = np.isin(groups, shared)
    parts = sums["calls"], sums["time"], sums["calls"] * matched, sums["time"] * matched, ~matched
    columns = (np.bincount(kernel[groups], part, kernel_count).astype(np.int64) for part in parts)
    return [KernelSideTotals(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def _classify_unmatched(before: KernelSideTotals, after: KernelSideTotals) -> ChangeVerdict:
    return "new" if not before.calls else "vanished" if not after.calls else "unmatched"


def _assign_verdicts(
    changes: list[KernelChange], parent: Ints, paired: PairedDistributions, threshold: float, min_impact_ns: float
) -> None:
    """Set the ratio, margin and verdict of `changes`. `parent` maps each group of `paired` to its index in
    `changes`.
    """
    limit = math.log1p(threshold)
    shifts = paired.estimate_shifts(parent)
    first_group = np.unique(parent, return_index=True)[1]
    columns = (column.tolist() for column in (shifts.shift, shifts.margin, first_group))
    shapeless = []
    for change, shift, margin, group in zip(changes, *columns, strict=True):
        is_significant = abs(shift) > margin
        if abs(shift) > limit and not change.has_shapes:
            durations = DistributionShift(paired, group, shift)
            calls = change.before.calls, change.after.calls
            # With very few calls and unequal counts, the two sides may have run different shapes.
            is_significant &= min(calls) >= MIN_CALLS or min(calls) == max(calls)
            if is_significant := is_significant or durations.has_shifted_past(math.copysign(limit / 2, shift)):
                shapeless.append((change, durations))
        change.margin = math.exp(margin)
        _set_verdict(change, shift, is_significant, limit, min_impact_ns)

    for change, durations in _select_remixed(shapeless, sum(c.after.matched_ns for c in changes)):
        if shift := durations.estimate_mode_shift():
            change.margin = None
            _set_verdict(change, shift, True, limit, min_impact_ns)
        else:
            _set_remixed(change)
    for change, group in zip(changes, first_group.tolist(), strict=True):
        if not change.has_shapes and _has_longer_tail(change, DistributionShift(paired, group, 0), threshold):
            means = paired.after.mean[group] / paired.before.mean[group]
            if means > 1 + threshold:
                _set_verdict(change, math.log(means), False, limit, min_impact_ns)
                change.confounder, change.margin = "shapes", None


def _has_longer_tail(change: KernelChange, durations: DistributionShift, threshold: float) -> bool:
    """Return whether a kernel without shapes has AFTER calls so long that their shapes may be larger."""
    if change.verdict == "unclear" and change.delta_ns > 0 and not change.has_too_few_calls:
        # The typical call also appears slower, so twice BEFORE's longest duration is not an isolated stall.
        return durations.has_maximum_doubled()
    return change.verdict in ("unchanged", "remixed") and durations.has_longer_tail(threshold)


def _withdraw_confounded_verdicts(changes: list[KernelChange], replaced: Container[str], waiting: set[str]) -> None:
    """Withdraw the verdicts that peer waits or a replacement, not the kernel's speed, could explain."""
    for change in changes:
        has_changed = change.verdict not in ("unchanged", "remixed")
        if change.name in waiting:
            change.confounder = "waits"
            change.verdict = "unclear" if has_changed else change.verdict
        elif has_changed and change.name in replaced and not change.has_shapes:
            _set_remixed(change)


def _set_remixed(change: KernelChange) -> None:
    change.verdict, change.confounder = "remixed", ""
    change.ratio, change.margin, change.delta_ns = None, None, 0.0


def _set_verdict(change: KernelChange, shift: float, is_significant: bool, limit: float, min_impact_ns: float) -> None:
    """Set the ratio, delta and verdict of `change`. `shift` and `limit` are natural logarithms of ratios."""
    change.ratio = math.exp(shift)
    change.delta_ns = change.after.matched_ns * (1 - 1 / change.ratio)
    if abs(shift) <= limit:
        change.verdict = "unchanged"
    elif not is_significant:
        change.verdict = "unclear"
    elif shift < 0:
        change.verdict = "faster"
    else:
        change.verdict = "regression" if change.delta_ns >= min_impact_ns else "slower"


def _select_remixed(
    shifted: list[tuple[KernelChange, DistributionShift]], total_ns: int
) -> list[tuple[KernelChange, DistributionShift]]:
    """Return those of `shifted`, the kernels without shapes that changed significantly, that ran another shape mix.

    If much of the job's time did, a kernel with few calls may have run a shape on one side only, so a shifted range no
    longer proves a change of speed.
    """
    within_range = [(change, durations) for change, durations in shifted if durations.is_range_unchanged()]
    if sum(change.after.matched_ns for change, _ in within_range) < _REMIXED_JOB_SHARE * total_ns:
        return within_range
    return [
        (c, distribution)
        for c, distribution in shifted
        if distribution.is_range_unchanged() or not distribution.is_shift_uniform()
    ]


def _set_mix_ratios(changes: list[KernelChange], parent: Ints, paired: PairedDistributions) -> None:
    """Set `baseline_ns` and `mix_ratio`: with AFTER's calls at BEFORE's latency, the remaining change in the mean is
    the mix.
    """
    baseline_times = np.bincount(parent, paired.after.calls * paired.before.mean).tolist()
    for change, matched_ns in zip(changes, baseline_times, strict=True):
        before, after, change.baseline_ns = change.before, change.after, matched_ns
        unmatched_ns = after.time_ns - after.matched_ns
        if not change.has_shapes:
            matched_ns, unmatched_ns = 0, after.time_ns
        mean_ns = (matched_ns + unmatched_ns / (change.ratio or 1)) / after.calls
        change.mix_ratio = mean_ns * before.calls / before.time_ns if before.time_ns else None


def _set_shape_changes(
    changes: list[KernelChange],
    parent: Ints,
    paired: PairedDistributions,
    texts: list[str],
    threshold: float,
    min_impact_ns: float,
) -> None:
    """Append the significantly changed shapes to `shapes` of each kernel that has several."""
    shifts = paired.estimate_shifts(np.arange(len(parent)))
    ratios = np.exp(shifts.shift)
    delta_ns = paired.after.total * (1 - 1 / ratios)
    has_changed = np.abs(shifts.shift) > np.maximum(shifts.margin, math.log1p(threshold))
    one_of_several = np.bincount(parent)[parent] > 1
    for group in np.flatnonzero(has_changed & one_of_several & (np.abs(delta_ns) >= min_impact_ns)).tolist():
        values = ratios[group], delta_ns[group], paired.before.mean[group], paired.after.mean[group]
        changes[parent[group]].shapes.append(ShapeChange(texts[group], *map(float, values)))


def _set_block_changes(changes: list[KernelChange], parent: Ints, old: GroupedSums, new: GroupedSums) -> None:
    """Set `blocks` of each kernel whose range of block counts changed on some shape."""

    def format_block_range(sums: GroupedSums, group: int) -> str:
        low, high = sums["min"][group], sums["max"][group]
        return str(high) if low == high else f"{low}-{high}"

    has_blocks = (old["min"] > 0) & (new["min"] > 0)
    differ = np.flatnonzero(has_blocks & ((old["min"] != new["min"]) | (old["max"] != new["max"])))
    for group in differ[np.argsort(new["time"][differ])].tolist():
        changes[parent[group]].blocks = format_block_range(old, group), format_block_range(new, group)


def _set_counter_changes(changes: list[KernelChange], parent: Ints, old: GroupedSums, new: GroupedSums) -> None:
    """Set `counter` to the counter that changed most, with both sides weighted by AFTER's shape mix.

    A pipe ratio that rose in a slower kernel, or fell in a faster one, has priority: it is the cause, and the other
    pipes' ratios change only as a consequence.
    """
    before_values, after_values = counters.compute_counter_values(old), counters.compute_counter_values(new)
    candidates: list[list[tuple[bool, float, CounterChange]]] = [[] for _ in changes]
    for counter_key in before_values.keys() & after_values.keys():
        is_collected = np.isfinite(before_values[counter_key]) & np.isfinite(after_values[counter_key])
        weights = np.where(is_collected, new["time"], 0)
        means = (_compute_weighted_means(side[counter_key], weights, parent) for side in (before_values, after_values))
        for change, kernel_candidates, before, after in zip(changes, candidates, *means, strict=True):
            delta = (after - before) / (max(before, after, 1) if counter_key.family == "bandwidth" else 1)
            if abs(delta) >= _MIN_COUNTER_DELTA:
                is_cause = counter_key.family == "pipe" and delta * change.delta_ns > 0
                kernel_candidates.append((is_cause, abs(delta), CounterChange(counter_key, (before, after))))
    for change, kernel_candidates in zip(changes, candidates, strict=True):
        if kernel_candidates and change.verdict in ("regression", "slower", "faster"):
            change.counter = max(kernel_candidates)[2]


def _compute_weighted_means(values: Floats, weights: Ints, parent: Ints) -> list[float]:
    """Return the weighted mean of `values` for each `parent`; NaN where the weights are 0."""
    sums = np.bincount(parent, np.where(weights, values, 0) * weights)
    means: list[float] = counters.divide_or_nan(sums, np.bincount(parent, weights)).tolist()
    return means
