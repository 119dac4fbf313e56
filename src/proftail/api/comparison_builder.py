"""The implementation of `api.compare`."""

import difflib
from collections.abc import Collection, Mapping
from typing import Literal

from proftail.aggregation.core.label_index import KernelGroups
from proftail.aggregation.offline.comparison import thresholds
from proftail.aggregation.offline.comparison.kernels import KernelThresholds
from proftail.aggregation.offline.comparison.profile import ComparisonProfile, KernelMatcher, StepCallTotals
from proftail.aggregation.offline.comparison.thresholds import ComparisonThresholds, Timings
from proftail.api.cluster import open_cluster_input
from proftail.api.input import Paths, ProfileInput, check_step_kernel
from proftail.common.errors import UserError
from proftail.config.settings import Settings
from proftail.exporters.reports.comparison_report import ComparisonReport
from proftail.exporters.reports.result_tables import ResultSet


def compare(
    before: Paths,
    after: Paths,
    *,
    match: Literal["kernel", "op-type"] = "kernel",
    map: Mapping[str, str] | None = None,
    skip_warmup: int = 0,
    threshold: float = 10,
    min_impact: float = 0.5,
    min_coverage: float = 50,
    total_threshold: float | None = None,
    step_threshold: float | None = None,
    top: int | None = None,
    step_kernel: str = "",
    scheduler: str | None = None,
    settings: Settings | None = None,
) -> ComparisonReport:
    """Compare the profiles at `before` and `after`, each one path or several, and return what got slower or faster.

    The keyword arguments are the command's flags, with thresholds in percent. A regression raises no exception: see the
    result's `passed`. Raises `UserError` if a side has no readable data, has implausible results or lacks a name in
    `map`.
    """
    if match not in ("kernel", "op-type"):
        raise ValueError(f"match must be 'kernel' or 'op-type', got {match!r}")
    profiles = open_cluster_input(before, settings, scheduler), open_cluster_input(after, settings, scheduler)
    step_kernel, renames = profiles[0].resolve_step_kernel(step_kernel), dict(map or {})
    matcher = KernelMatcher(profiles[0].settings.create_name_normalizer(), match == "op-type", renames)
    groups = KernelGroups[str](by_shape=True)
    before_side, after_side = (
        _ComparisonSide(profile, ComparisonProfile(matcher, groups, skip_warmup, step_kernel)) for profile in profiles
    )
    warnings = before_side.warnings + after_side.warnings
    for before_value, after_value in renames.items():
        before_side.require_name("BEFORE", match, before_value, before_side.comparison_profile.renamed)
        after_side.require_name("AFTER", match, after_value, after_side.comparison_profile.names)
    for label, side in (("BEFORE", before_side), ("AFTER", after_side)):
        if side.comparison_profile.skipped.row_count and not side.comparison_profile.measured_ns:
            raise UserError(f"--skip-warmup {skip_warmup} leaves none of {label}'s calls")
        if before_side.comparison_profile.step_times.steps and after_side.comparison_profile.step_times.steps:
            side.read_step_calls()
        warnings += check_step_kernel(step_kernel, side.comparison_profile.step_times.follows_step_kernel, label)

    kernel_thresholds = KernelThresholds(threshold / 100, min_impact / 100)
    growth_thresholds = (None if limit is None else limit / 100 for limit in (total_threshold, step_threshold))
    comparison = thresholds.build_comparison(
        before_side.comparison_profile,
        after_side.comparison_profile,
        ComparisonThresholds(kernel_thresholds, min_coverage / 100, *growth_thresholds),
        (before_side.get_renamed_timings(after_side, renames), after_side.timings),
        (before_side.results.get_outcomes(), after_side.results.get_outcomes()),
    )
    if step_threshold is not None and comparison.time_attribution is None:
        warnings.insert(0, "--step-threshold gates nothing unless both sides ran kernels")
    for property_name, before_value, after_value in comparison.differences:
        if property_name == "chip":
            warnings.insert(0, f"BEFORE ran on {before_value} and AFTER on {after_value}")
    if comparison.time_attribution and comparison.time_attribution.per_step:
        warnings[:0] = _check_step_boundaries(
            {"BEFORE": before_side.comparison_profile, "AFTER": after_side.comparison_profile}
        )
    return ComparisonReport(comparison, top, warnings)


def _check_step_boundaries(sides: Mapping[str, ComparisonProfile]) -> list[str]:
    """Return a warning if only one side's steps extend beyond their first and last tasks.

    A database has the host's step marks, whereas a CSV export of the same run has only kernel times.
    """
    overhang_shares = {
        label: side.step_times.step_time_outside_tasks_ns / max(side.step_times.sum_time_breakdown(True).profiled_ns, 1)
        for label, side in sides.items()
    }
    min_side, max_side = sorted(overhang_shares, key=overhang_shares.__getitem__)
    if overhang_shares[min_side] or overhang_shares[max_side] < 0.01:
        return []
    return [
        f"{overhang_shares[max_side]:.0%} of {max_side}'s step time lies outside its first and last tasks and "
        f"counts as idle, which {min_side}'s steps leave out; give both sides the same kind of input"
    ]


class _ComparisonSide:
    """One side of a comparison. The constructor reads `profile` into `comparison_profile` and `results`."""

    def __init__(self, profile: ProfileInput, comparison_profile: ComparisonProfile) -> None:
        self._input, self.comparison_profile, self.results = profile, comparison_profile, ResultSet()
        read_result = profile.read_runs(comparison_profile, self.results)
        for run in read_result.runs:
            if run.counts.has_implausible_rows:
                evidence = run.counts.plausibility.get_evidence()
                raise UserError(f"{run.path}: cannot be compared, as its results are implausible ({evidence})")
        self.warnings = read_result.warnings
        self.timings = self.results.get_timings()
        # `--map` accepts a result's name, or its title in the table (name and variant).
        self._result_names = {
            alias: name for _, name, variant in self.timings for alias in (name, f"{name} {variant}".strip())
        }

    def require_name(self, label: str, match: str, name: str, kernel_names: Collection[str]) -> None:
        """Raise `UserError`, with suggestions, unless `name` is in `kernel_names` or names a benchmark result."""
        if name in kernel_names or name in self._result_names:
            return
        available_names = [*self.comparison_profile.names, *self._result_names]
        substring_matches = sorted(candidate for candidate in available_names if name.lower() in candidate.lower())
        suggestions = ", ".join(substring_matches[:3] or difflib.get_close_matches(name, available_names))
        noun = match.replace("-", " ") if self.comparison_profile.names else "result"
        raise UserError(f"--map: {label} has no {noun} named {name}{f'; it has {suggestions}' * bool(suggestions)}")

    def read_step_calls(self) -> None:
        """Read the input again to total the calls inside steps, unless every call is inside one."""
        comparison_profile = self.comparison_profile
        if comparison_profile.has_calls_outside_steps:
            comparison_profile.step_calls = StepCallTotals(
                comparison_profile.matcher, comparison_profile.groups, comparison_profile.step_times.steps_by_run
            )
            self._input.read_runs(comparison_profile.step_calls)

    def get_renamed_timings(self, other: _ComparisonSide, renames: Mapping[str, str]) -> Timings:
        """Return the benchmark timings, keyed by the names in `other` that `renames` maps them to."""
        source_names, target_names = self._result_names, other._result_names
        names = {
            source_names[old_name]: target_names[new_name]
            for old_name, new_name in renames.items()
            if old_name in source_names and new_name in target_names
        }
        # Renamed results sort last, so they overwrite a result that already has the target name.
        sorted_timings = sorted(self.timings.items(), key=lambda item: item[0][1] in names)
        return {
            (source, names.get(name, name), variant): timings for (source, name, variant), timings in sorted_timings
        }
