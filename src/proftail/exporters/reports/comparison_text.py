"""The text of a comparison: its totals, its verdict and suggested flags."""

from proftail.aggregation.offline.comparison.kernels import KernelChange
from proftail.aggregation.offline.comparison.replacements import KernelReplacement
from proftail.aggregation.offline.comparison.thresholds import Comparison, ResultChange, TotalsComparison
from proftail.aggregation.offline.comparison.time_attribution import TimeAttribution
from proftail.exporters.reports import tables
from proftail.exporters.reports.tables import format_quantity

COMPONENT_LABELS = {
    "speed": "kernels' speed",
    "mix": "mix of shapes",
    "calls": "number of calls",
    "new": "new kernels",
    "vanished": "vanished kernels",
    "unclear": "speed or unrecorded shapes",
    "waiting": "kernels that wait for peers",
    "communication": "communication",
    "idle": "idle time",
    "overlap": "overlap, and tasks without a record",
}
_MIN_PASS_COVERAGE = 0.9
_UNCERTAINTY_TEMPLATES = {
    "": "Slower, but within the noise: {}.",
    "shapes": "Slower, or on larger shapes, which level 1 would tell apart: {}.",
    "waits": "Slower, but that includes waiting for peers: {}.",
}


def describe_verdict(comparison: Comparison) -> list[str]:
    """Return one line per failure, or else one line that starts with CAUTION if there are cautions and PASS if not."""
    if failures := _describe_failures(comparison):
        return failures
    no_regression_text = f"no regression over {_format_threshold(comparison.thresholds.kernel_thresholds.threshold)}"
    cautions = _describe_cautions(comparison)
    headline = (
        f"CAUTION: {no_regression_text}, but this is no all clear." if cautions else f"PASS: {no_regression_text}."
    )
    return [" ".join([headline, *_describe_uncertainties(comparison), *cautions])]


def _describe_failures(comparison: Comparison) -> list[str]:
    """Return one "FAIL:" sentence for each check that `comparison` fails."""
    thresholds, sentences = comparison.thresholds, []
    threshold = _format_threshold(thresholds.kernel_thresholds.threshold)
    if failures := comparison.failures:
        case_names = _join_names([f"{failure.name} ({failure.outcome})" for failure in failures])
        sentences.append(f"FAIL: {format_quantity(len(failures), 'case')} stopped passing: {case_names}.")
    if regressions := comparison.regressions:
        count_text = format_quantity(len(regressions), "regression")
        sentences.append(f"FAIL: {count_text} over {threshold}: {_format_changes(regressions)}.")
    if not comparison.totals:
        sentences.append("FAIL: cannot judge: there are no kernels or results to compare.")
    for subject, totals in comparison.totals.items():
        if comparison.has_low_coverage(totals):
            sentences.append(
                f"FAIL: cannot judge: only {totals.coverage:.0%} of the {subject}' time could be "
                f"compared, and --min-coverage is {thresholds.min_coverage:.0%}. "
                + _explain_low_coverage(comparison, subject, totals)
            )
        if comparison.has_excess_total_growth(totals):
            sentences.append(
                f"FAIL: the {subject}' total time{' per step' * totals.per_step} changed by "
                f"{tables.format_change(totals.ratio or 1)}, and --total-threshold is "
                f"{_format_threshold(thresholds.total_threshold or 0)}."
            )
    if comparison.time_attribution and "step" in comparison.findings:
        limit = _format_threshold(thresholds.step_threshold or 0)
        sentences.append(f"FAIL: {_describe_growth(comparison.time_attribution)}, and --step-threshold is {limit}.")
    return sentences


def _describe_uncertainties(comparison: Comparison) -> list[str]:
    """Return sentences about possible slowdowns that the data cannot confirm."""
    sentences, suspects = [], comparison.inconclusive_slowdowns
    for uncertainty, template in _UNCERTAINTY_TEMPLATES.items():
        if matching_changes := [
            suspect
            for suspect in suspects
            if (suspect.confounder if isinstance(suspect, KernelChange) else "") == uncertainty
        ]:
            sentences.append(template.format(_format_changes(matching_changes)))
    if remixed_count := sum(change.verdict == "remixed" for change in comparison.kernels):
        sentences.append(
            f"{format_quantity(remixed_count, 'kernel')} seemingly ran another mix of shapes, which can hide a "
            "slowdown; profile at level 1 to match shapes."
        )
    if vanished_count := sum(change.verdict == "vanished" for change in comparison.results):
        sentences.append(f"AFTER has no time for {format_quantity(vanished_count, 'result')} that BEFORE timed.")
    return sentences


def _describe_cautions(comparison: Comparison) -> list[str]:
    """Return a sentence for each issue that passes under the current thresholds, naming the flag that would fail it."""
    thresholds, attribution, sentences = comparison.thresholds, comparison.time_attribution, []
    for replacement in comparison.slower_replacements[:1]:
        change_text = tables.format_change(replacement.after_ns / replacement.before_ns)
        one_to_one = len(replacement.before) == len(replacement.after) == 1
        flag = f"; --map {replacement.before[0]}={replacement.after[0]} would judge it" * one_to_one
        sentences.append(f"{format_replacement_title(replacement)} changed that place by {change_text}{flag}.")
    for subject, totals in comparison.totals.items():
        if totals.coverage < _MIN_PASS_COVERAGE:
            sentences.append(
                f"{1 - totals.coverage:.0%} of the {subject}' time was not judged; "
                f"--min-coverage {_MIN_PASS_COVERAGE * 100:g} would fail it."
            )
    if (
        attribution
        and thresholds.step_threshold is None
        and comparison.has_step_growth_over(thresholds.kernel_thresholds.threshold)
    ):
        growth, flag = (
            _describe_growth(attribution),
            f"--step-threshold {thresholds.kernel_thresholds.threshold * 100:g}",
        )
        sentences.append(f"{growth[0].upper()}{growth[1:]}; {flag} would fail it.")
    elif growth := _describe_kernel_time_growth(comparison):
        sentences.append(growth)
    return sentences


def _describe_kernel_time_growth(comparison: Comparison) -> str:
    """Return a caution if total kernel time grew past the threshold and no flag limits it, or an empty string.

    Kernel time can grow a lot without changing the time of a step that mostly waits.
    """
    thresholds, attribution, kernel_totals = (
        comparison.thresholds,
        comparison.time_attribution,
        comparison.totals.get("kernels"),
    )
    if not (attribution and kernel_totals) or (thresholds.total_threshold, thresholds.step_threshold) != (None, None):
        return ""
    is_same_work = kernel_totals.per_step or (
        attribution.per_step and attribution.sample_counts[0] == attribution.sample_counts[1]
    )
    if not is_same_work or (ratio := kernel_totals.ratio or 1) <= 1 + thresholds.kernel_thresholds.threshold:
        return ""
    flag = f"--total-threshold {thresholds.kernel_thresholds.threshold * 100:g}"
    return f"The kernels' time grew by {ratio - 1:.1%}; {flag} would fail it."


def _describe_growth(attribution: TimeAttribution) -> str:
    largest = max(attribution.components, key=attribution.components.__getitem__)
    subject = "a step" if attribution.per_step else "the span"
    return f"{subject} grew by {attribution.ratio - 1:.1%}, most of all from {COMPONENT_LABELS[largest]}"


def _format_changes(changes: list[KernelChange | ResultChange]) -> str:
    return _join_names(
        [f"{format_change_title(change)} ({tables.format_change(change.ratio or 1)})" for change in changes]
    )


def _join_names(names: list[str]) -> str:
    """Join the first three of `names`, and add the count of the rest."""
    return ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)


def _format_threshold(share: float) -> str:
    return f"{share * 100:g}%"


def describe_attribution(attribution: TimeAttribution) -> str:
    """Return a sentence that compares the step times, or the spans unless both sides have steps."""
    times = (
        f"{format_duration(attribution.before_ns / 1e9)} before, {format_duration(attribution.after_ns / 1e9)} after "
        f"({format_signed_duration(attribution.total_ns / 1e9)}, {tables.format_change(attribution.ratio)})"
    )
    before, after = attribution.sample_counts
    if attribution.per_step:
        steps = "inferred steps" if attribution.inferred else "steps"
        return f"A step: {times}. These are averages of {before:,} and {after:,} {steps}."
    averaged = " on the average device and run" * (before + after > 2)
    return f"The span{averaged}: {times}. Not both sides have steps, so give both the same work."


def describe_totals(subject: str, totals: TotalsComparison) -> str:
    """Return sentences with the total time and coverage of `subject`, "kernels" or "results", on each side."""
    before, after = totals.before, totals.after
    change = f" ({tables.format_change(totals.ratio)})" if totals.ratio else ""
    return (
        f"Total time of {subject}{' per step' * totals.per_step}: "
        f"{format_duration(before.seconds)} before, {format_duration(after.seconds)} after{change}. "
        f"Compared like with like: {before.coverage or 0:.0%} of the time before and "
        f"{after.coverage or 0:.0%} after."
    )


def _explain_low_coverage(comparison: Comparison, subject: str, totals: TotalsComparison) -> str:
    """Return a hint for the cause that accounts for the most uncompared time."""
    if not (totals.before.seconds and totals.after.seconds):
        return f"{'AFTER' if totals.before.seconds else 'BEFORE'} has no {subject}."
    if subject == "results":
        return "Run the same cases on both sides."
    time_ns_by_hint = {
        "If a kernel was renamed, give --map OLD=NEW or --match op-type.": sum(
            change.before.time_ns + change.after.time_ns
            for change in comparison.kernels
            if change.verdict in ("new", "vanished")
        ),
        "The two sides ran different shapes.": sum(
            side_totals.time_ns - side_totals.matched_ns
            for change in comparison.kernels
            if change.before.calls and change.after.calls
            for side_totals in (change.before, change.after)
        ),
        "Kernels that look slower were called too seldom to tell; profile more calls.": sum(
            change.before.matched_ns + change.after.matched_ns
            for change in comparison.kernels
            if change.has_too_few_calls
        ),
        "Kernels without recorded shapes grew past their old range; profile at level 1.": sum(
            change.before.time_ns + change.after.time_ns
            for change in comparison.kernels
            if change.confounder == "shapes"
        ),
    }
    return max(time_ns_by_hint, key=time_ns_by_hint.__getitem__)


def format_change_title(change: KernelChange | ResultChange) -> str:
    if isinstance(change, KernelChange):
        return change.name
    return f"{change.name} {change.variant}".strip()


def format_replacement_title(replacement: KernelReplacement) -> str:
    return " -> ".join(map(", ".join, (replacement.before, replacement.after)))


def format_duration(seconds: float) -> str:
    """Format `seconds` in us, ms or s, using the smallest unit in which the value is below 1,000."""
    for unit, unit_seconds in (("us", 1e-6), ("ms", 1e-3)):
        if abs(seconds) < 999.95 * unit_seconds:
            return f"{tables.format_decimal(seconds / unit_seconds)} {unit}"
    return f"{tables.format_decimal(seconds)} s"


def format_signed_duration(seconds: float) -> str:
    seconds = round(seconds, 9) or 0  # Never "-0.000".
    return ("+" if seconds > 0 else "") + format_duration(seconds)
