"""Applies the pass/fail thresholds to a comparison of kernels, benchmark results or both."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Literal, NamedTuple

from proftail.aggregation.offline.comparison.environment import EnvironmentDifference
from proftail.aggregation.offline.comparison.kernels import (
    ChangeVerdict,
    KernelChange,
    KernelThresholds,
    compare_kernels,
)
from proftail.aggregation.offline.comparison.profile import ComparisonProfile
from proftail.aggregation.offline.comparison.replacements import KernelReplacement, find_replacements
from proftail.aggregation.offline.comparison.time_attribution import TimeAttribution, attribute_time_change
from proftail.parsers.benchmark_result import BenchmarkTiming

Timings = Mapping[tuple[str, str, str], Sequence[BenchmarkTiming]]
Finding = Literal["regression", "coverage", "total", "step", "stopped_passing"]
Outcomes = Mapping[tuple[str, str], Sequence[str]]
"""A test case's outcome in each run, keyed by source and name."""

_TIMER_JITTER_SECONDS = 0.5e-6
# The last three mean that the result was not checked.
_NO_FAILURE = {"PASS", "COMPILE_ONLY", "SUPPRESSED", "UNKNOWN"}


class ComparisonThresholds(NamedTuple):
    """The thresholds of a comparison, as fractions."""

    kernel_thresholds: KernelThresholds = KernelThresholds()
    min_coverage: float = 0.5  # The minimum share of each side's time that must be compared.
    total_threshold: float | None = None  # The maximum relative growth of the total time.
    step_threshold: float | None = None  # The maximum relative growth of a step, or else of the span.


class ResultChange(NamedTuple):
    """One benchmark result's median time on each side, and its verdict."""

    source: str
    name: str
    variant: str
    verdict: ChangeVerdict
    before_seconds: float | None
    after_seconds: float | None
    details: tuple[str, str] | None = None  # Set if they differ, such as the fastest tilings.

    @property
    def ratio(self) -> float | None:
        """The time after divided by the time before, or None if either is missing."""
        if self.before_seconds and self.after_seconds:
            return self.after_seconds / self.before_seconds
        return None

    @property
    def delta_seconds(self) -> float:
        return (self.after_seconds or 0) - (self.before_seconds or 0)


class FailedTestCase(NamedTuple):
    """A test case that passed in every BEFORE run and failed in at least one AFTER run."""

    source: str
    name: str
    outcome: str


class SideTotals(NamedTuple):
    """The total time of one side's kernels or benchmark results."""

    seconds: float
    coverage: float | None  # The share of `seconds` that was compared. None if the time is 0.


class TotalsComparison(NamedTuple):
    """The totals of both sides."""

    before: SideTotals
    after: SideTotals
    per_step: bool = False

    @property
    def ratio(self) -> float | None:
        both = self.before.seconds and self.after.seconds
        return self.after.seconds / self.before.seconds if both else None

    @property
    def coverage(self) -> float:
        return min(self.before.coverage or 0, self.after.coverage or 0)


class Comparison(NamedTuple):
    """The result of a comparison, with the thresholds that decide whether it passes."""

    thresholds: ComparisonThresholds
    kernels: list[KernelChange]
    results: list[ResultChange]
    totals: dict[str, TotalsComparison]  # Keyed by "kernels" and "results", if either side has any.
    time_attribution: TimeAttribution | None = None
    replacements: Sequence[KernelReplacement] = ()
    failures: Sequence[FailedTestCase] = ()
    differences: Sequence[EnvironmentDifference] = ()

    @property
    def regressions(self) -> list[KernelChange | ResultChange]:
        changes: list[KernelChange | ResultChange] = [*self.kernels, *self.results]
        return [change for change in changes if change.verdict == "regression"]

    @property
    def inconclusive_slowdowns(self) -> list[KernelChange | ResultChange]:
        """The slowdowns with the verdict "unclear": noise or another cause could explain them."""
        changes: list[KernelChange | ResultChange] = [
            *(change for change in self.kernels if change.delta_ns >= self._min_impact_ns),
            *(change for change in self.results if change.delta_seconds > 0),
        ]
        return [change for change in changes if change.verdict == "unclear"]

    @property
    def slower_replacements(self) -> list[KernelReplacement]:
        """The replacements that exceed both the kernel threshold and the minimum impact."""
        limit = 1 + self.thresholds.kernel_thresholds.threshold
        significant = (replacement for replacement in self.replacements if replacement.delta_ns >= self._min_impact_ns)
        return [replacement for replacement in significant if replacement.after_ns > replacement.before_ns * limit]

    @property
    def _min_impact_ns(self) -> float:
        return self.thresholds.kernel_thresholds.min_impact * sum(change.after.time_ns for change in self.kernels)

    def has_step_growth_over(self, threshold: float | None) -> bool:
        return threshold is not None and bool(self.time_attribution and self.time_attribution.ratio > 1 + threshold)

    def has_low_coverage(self, totals: TotalsComparison) -> bool:
        return totals.coverage < self.thresholds.min_coverage

    def has_excess_total_growth(self, totals: TotalsComparison) -> bool:
        threshold = self.thresholds.total_threshold
        return threshold is not None and (totals.ratio or 1) > 1 + threshold

    @property
    def findings(self) -> list[Finding]:
        """The reasons why the comparison fails; empty if it passes."""
        conditions: dict[Finding, bool] = {
            "regression": bool(self.regressions),
            "coverage": not self.totals or any(map(self.has_low_coverage, self.totals.values())),
            "total": any(map(self.has_excess_total_growth, self.totals.values())),
            "step": self.has_step_growth_over(self.thresholds.step_threshold),
            "stopped_passing": bool(self.failures),
        }
        return [finding for finding, is_met in conditions.items() if is_met]


def build_comparison(
    before: ComparisonProfile,
    after: ComparisonProfile,
    thresholds: ComparisonThresholds,
    timings: tuple[Timings, Timings] = ({}, {}),
    outcomes: tuple[Outcomes, Outcomes] = ({}, {}),
) -> Comparison:
    """Compare two profiles under `thresholds`. `timings` and `outcomes` are (BEFORE, AFTER) pairs."""
    replacements = _detect_replacements(before, after)
    replaced = {name for replacement in replacements for name in replacement.before}
    kernels = compare_kernels(before, after, thresholds.kernel_thresholds, replaced)
    results = _compare_results(*timings, thresholds.kernel_thresholds.threshold)
    totals = {}
    if kernels:
        totals["kernels"] = _compare_kernel_totals(kernels, before, after)
    if results:
        totals["results"] = _compare_result_totals(results)
    time_attribution = attribute_time_change(before, after, {kernel.name: kernel for kernel in kernels})
    failures, differences = _find_failed_test_cases(*outcomes), before.environment.find_differences(after.environment)
    return Comparison(thresholds, kernels, results, totals, time_attribution, replacements, failures, differences)


def _detect_replacements(before: ComparisonProfile, after: ComparisonProfile) -> list[KernelReplacement]:
    """Return the renames, fusions and splits that explain AFTER's new kernels."""
    before_calls, after_calls = before.count_calls_by_name(), after.count_calls_by_name()
    if not (new_calls := {name: calls for name, calls in after_calls.items() if name not in before_calls}):
        return []
    # Scale by the upper quartile of the call ratios: one side may have run longer, and replaced kernels must not lower
    # the estimate.
    ratios = sorted(after_calls[name] / calls for name, calls in before_calls.items() if name in after_calls) or [1]
    call_deficits = {
        name: calls * ratios[len(ratios) * 3 // 4] - after_calls[name] for name, calls in before_calls.items()
    }
    missing_calls = {name: calls for name, calls in call_deficits.items() if calls > 0}
    return find_replacements(before.list_sequences(), after.list_sequences(), new_calls, missing_calls)


def _find_failed_test_cases(before: Outcomes, after: Outcomes) -> list[FailedTestCase]:
    """Return the test cases that always passed in `before` and have a failing outcome in `after`."""
    passed = sorted(key for key, outcomes in before.items() if set(outcomes) == {"PASS"})
    failed = ((key, sorted(set(after.get(key, ())) - _NO_FAILURE)) for key in passed)
    return [FailedTestCase(*key, ", ".join(outcomes)) for key, outcomes in failed if outcomes]


def _compare_kernel_totals(
    kernels: list[KernelChange], before: ComparisonProfile, after: ComparisonProfile
) -> TotalsComparison:
    """Return each side's total seconds and the share that was compared. Totals are per step if both sides mark
    steps.
    """
    per_step = bool(before.marked_step_count and after.marked_step_count)
    compared = [change for change in kernels if change.is_compared]

    def compute_totals(profile: ComparisonProfile, compared_ns: int) -> SideTotals:
        seconds = profile.compute_total_ns() / 1e9 / (profile.marked_step_count if per_step else 1)
        return SideTotals(seconds, _compute_share(compared_ns, profile.measured_ns))

    return TotalsComparison(
        compute_totals(before, sum(change.before.matched_ns for change in compared)),
        compute_totals(after, sum(change.after.matched_ns for change in compared)),
        per_step,
    )


def _compare_result_totals(results: list[ResultChange]) -> TotalsComparison:
    """Return each side's total seconds of benchmark results, and the share that was compared."""

    def compute_totals(times: list[float | None]) -> SideTotals:
        seconds = sum(time or 0 for time in times)
        compared = sum(time or 0 for time, c in zip(times, results, strict=True) if c.ratio)
        return SideTotals(seconds, _compute_share(compared, seconds))

    return TotalsComparison(
        compute_totals([change.before_seconds for change in results]),
        compute_totals([change.after_seconds for change in results]),
    )


def _compute_share(part: float, total: float) -> float | None:
    return part / total if total else None


def _compare_results(before: Timings, after: Timings, threshold: float) -> list[ResultChange]:
    """Return the change of each benchmark result, by descending absolute time delta."""
    changes = []
    for key in sorted(before.keys() | after.keys()):
        old, new = before.get(key, ()), after.get(key, ())
        times = [[timing.seconds for timing in side] for side in (old, new)]
        before_seconds, after_seconds = (median(side) if side else None for side in times)
        details = [min(side, key=lambda t: t.seconds).detail for side in (old, new) if side]
        differing = (details[0], details[1]) if len(set(details)) == 2 else None
        verdict = _classify_result_change(times[0], times[1], threshold)
        changes.append(ResultChange(*key, verdict, before_seconds, after_seconds, differing))
    return sorted(changes, key=lambda change: -abs(change.delta_seconds))


def _classify_result_change(before: list[float], after: list[float], threshold: float) -> ChangeVerdict:
    """Return the verdict on one result's times in seconds. No minimum impact applies: each is a test that the user
    chose.
    """
    if not (before and after):
        return "vanished" if before else "new"
    fast, slow = sorted((before, after), key=median)
    if median(slow) <= median(fast) * (1 + threshold):
        return "unchanged"
    # Overlapping ranges of repeated runs are not significant, and neither is a delta within the timer's jitter.
    if min(slow) <= max(fast) or median(slow) - median(fast) < _TIMER_JITTER_SECONDS:
        return "unclear"
    return "regression" if slow is after else "faster"
