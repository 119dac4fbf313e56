"""The tables of a comparison: the page for text and Markdown, and the flat tables for CSV and JSON."""

import math
from typing import Any

from proftail.aggregation.offline.comparison.environment import EnvironmentDifference
from proftail.aggregation.offline.comparison.kernels import KernelChange, KernelSideTotals, ShapeChange
from proftail.aggregation.offline.comparison.replacements import KernelReplacement
from proftail.aggregation.offline.comparison.thresholds import Comparison, FailedTestCase, ResultChange
from proftail.aggregation.offline.comparison.time_attribution import CallCountChange, TimeAttribution
from proftail.common.table import Table, TableColumn, build_table
from proftail.exporters.reports import tables
from proftail.exporters.reports.comparison_text import (
    COMPONENT_LABELS,
    describe_attribution,
    describe_totals,
    describe_verdict,
    format_change_title,
    format_duration,
    format_replacement_title,
    format_signed_duration,
)
from proftail.exporters.reports.tables import format_quantity

KERNEL_NAME_COLUMN: TableColumn[KernelChange] = TableColumn("kernel", "Kernel", getter=lambda change: change.name)
_COUNTER_UNITS = {"pipe": "ratio", "bandwidth": "GB/s", "cache_hit": "hit ratio"}
_IDLE_CAUSE_LABELS = {
    "host": "idle, waiting for the host",
    "queued": "idle, with the next task queued",
    "unknown": "idle, cause unknown",
}
_MIN_LISTED_SHARE = 0.0005


def build_page(comparison: Comparison, top: int | None) -> list[Table | str]:
    """Return the paragraphs and tables of a comparison, with up to `top` rows per table."""
    compared_kernels = [attribution for attribution in comparison.kernels if attribution.ratio]
    listed_kernels, attribution = select_top_changes(compared_kernels, top), comparison.time_attribution
    return [
        *((describe_attribution(attribution), _build_attribution_table(attribution)) if attribution else ()),
        build_environment_table(comparison),
        *(describe_totals(subject, totals) for subject, totals in comparison.totals.items()),
        add_truncation_note(_build_matched_kernel_table(listed_kernels), len(compared_kernels)),
        _build_launch_change_table(listed_kernels),
        truncate_table(build_shape_table(comparison), top),
        truncate_table(build_call_count_table(attribution), top),
        truncate_table(_build_shape_mix_table(comparison), top),
        truncate_table(build_replacement_table(comparison), top),
        truncate_table(_build_unmatched_kernel_table(comparison, "new"), top),
        truncate_table(_build_unmatched_kernel_table(comparison, "vanished"), top),
        add_truncation_note(build_result_table(select_top_changes(comparison.results, top)), len(comparison.results)),
        build_failure_table(comparison),
        *describe_verdict(comparison),
    ]


def _build_attribution_table(attribution: TimeAttribution) -> Table:
    """Return the table that attributes the change in step or span time to its causes."""
    parts = {COMPONENT_LABELS[part]: ns for part, ns in attribution.components.items() if part != "idle"}
    parts |= {_IDLE_CAUSE_LABELS[cause]: ns for cause, ns in attribution.idle_causes.items()}
    if causes := attribution.communication_causes:
        del parts[COMPONENT_LABELS["communication"]]
        parts |= {f"communication: {cause}": ns for cause, ns in causes.items()}
    columns: list[TableColumn[str]] = [
        TableColumn("", "Part", getter=lambda part: part[0].upper() + part[1:]),
        TableColumn("", "Lost", format_signed_duration, lambda part: parts[part] / 1e9),
        TableColumn("", "Of before", tables.format_change, lambda part: 1 + parts[part] / attribution.before_ns),
    ]
    listed_parts = [part for part, ns in parts.items() if abs(ns) >= _MIN_LISTED_SHARE * attribution.before_ns]
    return build_table("", "Why", columns, sorted(listed_parts, key=lambda part: -abs(parts[part])))


def _build_matched_kernel_table(kernels: list[KernelChange]) -> Table:
    """Return the table of the time delta of each of `kernels` on matched shapes."""
    columns: list[TableColumn[KernelChange]] = [
        KERNEL_NAME_COLUMN,
        TableColumn("", "Lost", format_signed_duration, lambda change: change.delta_ns / 1e9),
        TableColumn("", "Change", tables.format_change, lambda change: change.ratio),
        TableColumn("", "Noise", _format_noise, lambda change: change.margin),
        TableColumn("", "Before", format_duration, lambda change: _get_seconds_per_call(change, change.baseline_ns)),
        TableColumn(
            "", "After", format_duration, lambda change: _get_seconds_per_call(change, change.after.matched_ns)
        ),
        TableColumn("", "Calls", tables.format_count, lambda change: change.after.matched_calls),
        TableColumn("", "Verdict", getter=lambda change: change.verdict if change.verdict != "unchanged" else ""),
    ]
    verdicts = {change.verdict for change in kernels}
    notes = {
        "slower: over the threshold, but under --min-impact.": "slower" in verdicts,
        "unclear: noise, unrecorded shapes or waiting for peers could explain it.": "unclear" in verdicts,
        "Without recorded shapes, Change is that of equal quantiles and can differ from that of "
        "the averages; profile at level 1 to match shapes.": not all(change.has_shapes for change in kernels),
    }
    note = " ".join(text for text, applies in notes.items() if applies)
    return build_table("", "Like with like, by time lost (+) or gained (-)", columns, kernels, note)


def _build_launch_change_table(kernels: list[KernelChange]) -> Table:
    """Return the table of the `kernels` whose block count or hardware counters changed."""
    columns: list[TableColumn[KernelChange]] = [
        KERNEL_NAME_COLUMN,
        TableColumn("", "Blocks", getter=lambda change: format_transition("", change.blocks) or None),
        TableColumn("", "Counter that moved", getter=_describe_counter_change),
    ]
    return build_table(
        "", "What else changed", columns, [change for change in kernels if change.blocks or change.counter]
    )


def _build_shape_mix_table(comparison: Comparison) -> Table:
    """Return the table of kernels on both sides whose distribution of shapes changed."""
    thresholds = comparison.thresholds.kernel_thresholds
    total_ns = sum(change.after.time_ns for change in comparison.kernels)

    def get_impact_ns(change: KernelChange) -> float:
        """Return the time delta due to the shape mix, or the time in either side's unmatched shapes if larger."""
        before, after, mix = change.before, change.after, change.mix_ratio or 1
        mix_delta_ns = after.time_ns * abs(1 - 1 / mix) * (abs(math.log(mix)) > math.log1p(thresholds.threshold))
        return max(mix_delta_ns, before.time_ns - before.matched_ns, after.time_ns - after.matched_ns)

    def describe_shapes(change: KernelChange) -> str | None:
        counts = ((change.after.unmatched_shape_count, "new"), (change.before.unmatched_shape_count, "gone"))
        description = ", ".join(f"{count:,} {label}" for count, label in counts if count)
        return (description or "same") if change.has_shapes else "not recorded"

    columns: list[TableColumn[KernelChange]] = [
        KERNEL_NAME_COLUMN,
        TableColumn("", "Avg before", format_duration, lambda change: get_average_seconds(change.before)),
        TableColumn("", "Avg after", format_duration, lambda change: get_average_seconds(change.after)),
        TableColumn("", "From mix", tables.format_change, lambda change: change.mix_ratio),
        TableColumn("", "Shapes", getter=describe_shapes),
    ]
    common_kernels = [change for change in comparison.kernels if change.before.calls and change.after.calls]
    listed_kernels = [
        change
        for change in common_kernels
        if not change.ratio or get_impact_ns(change) > thresholds.min_impact * total_ns
    ]
    listed_kernels.sort(key=get_impact_ns, reverse=True)
    return build_table("", "A different mix of shapes, which is no change of speed", columns, listed_kernels)


def _build_unmatched_kernel_table(comparison: Comparison, verdict: str) -> Table:
    """Return the table of kernels that ran on only one side. `verdict` is "new" or "vanished"."""

    def get_side_totals(change: KernelChange) -> KernelSideTotals:
        return change.after if change.after.calls else change.before

    columns: list[TableColumn[KernelChange]] = [
        KERNEL_NAME_COLUMN,
        TableColumn("", "Total", format_duration, lambda change: get_side_totals(change).time_ns / 1e9),
        TableColumn("", "Calls", tables.format_count, lambda change: get_side_totals(change).calls),
        TableColumn("", "Avg", format_duration, lambda change: get_average_seconds(get_side_totals(change))),
    ]
    unmatched_kernels = [change for change in comparison.kernels if change.verdict == verdict]
    unmatched_kernels.sort(key=lambda change: -get_side_totals(change).time_ns)
    return build_table("", f"{verdict.capitalize()} kernels", columns, unmatched_kernels)


def _describe_counter_change(change: KernelChange) -> str | None:
    """Return the name and the before and after values of the hardware counter of `change`, or None if it has none."""
    if not change.counter:
        return None
    (family, core, name), (before, after) = change.counter
    formatter = tables.format_giga if family == "bandwidth" else tables.format_ratio
    core = "" if core == "unified" else core
    label = f"{core} {name} {_COUNTER_UNITS[family]}" if name else family.replace("_", " ")
    return format_transition(f"{label.strip()} ", (formatter(before), formatter(after)))


def _get_seconds_per_call(change: KernelChange, time_ns: float) -> float:
    """Return `time_ns` in seconds per matched call of the AFTER side."""
    return time_ns / (change.after.matched_calls * 10**9)


def _format_noise(margin: float) -> str:
    return f"{margin - 1:.0%}" if margin < 2 else ">99%"


def build_flat_tables(comparison: Comparison, top: int | None) -> list[Table]:
    """Return the tables for CSV and JSON, with up to `top` rows each besides regressions."""
    return [
        _build_kernel_table(select_top_changes(comparison.kernels, top)),
        build_result_table(select_top_changes(comparison.results, top)),
        truncate_table(build_shape_table(comparison), top),
        truncate_table(build_call_count_table(comparison.time_attribution), top),
        truncate_table(build_replacement_table(comparison), top),
        build_failure_table(comparison),
        build_environment_table(comparison),
    ]


def build_json_document(comparison: Comparison, top: int | None) -> dict[str, Any]:
    """Return the JSON document of `comparison`, without warnings."""
    thresholds, min_coverage, total_threshold, step_threshold = comparison.thresholds
    return {
        "passed": not comparison.findings,
        "findings": comparison.findings,
        "verdict": " ".join(describe_verdict(comparison)),
        "rule": {
            "threshold_ratio": thresholds.threshold,
            "min_impact_ratio": thresholds.min_impact,
            "min_coverage_ratio": min_coverage,
            "total_threshold_ratio": total_threshold,
            "step_threshold_ratio": step_threshold,
        },
        **_build_attribution_records(comparison.time_attribution),
        "totals": {
            subject: {
                "before_seconds": totals.before.seconds,
                "after_seconds": totals.after.seconds,
                "per_step": totals.per_step,
                "ratio": _round_value(totals.ratio),
                "before_coverage_ratio": _round_value(totals.before.coverage),
                "after_coverage_ratio": _round_value(totals.after.coverage),
            }
            for subject, totals in comparison.totals.items()
        },
        **{table.name: tables.build_records(table) for table in build_flat_tables(comparison, top)},
    }


def _build_attribution_records(attribution: TimeAttribution | None) -> dict[str, Any]:
    """Return the `change` and `pace` objects of the JSON output, in seconds. Both are None without an `attribution`."""
    if attribution is None:
        return {"change": None, "pace": None}
    parts = {f"{part}_seconds": _to_seconds(ns) for part, ns in attribution.components.items()}
    return {
        "change": {"total_seconds": round(sum(parts.values()), 9), **parts},
        "pace": {
            "per_step": attribution.per_step,
            "inferred": attribution.inferred,
            "before_seconds": _to_seconds(attribution.before_ns),
            "after_seconds": _to_seconds(attribution.after_ns),
            "ratio": _round_value(attribution.ratio),
            **{f"idle_{cause}_seconds": _to_seconds(ns) for cause, ns in attribution.idle_causes.items()},
            **dict.fromkeys(("communication_wait_seconds", "communication_transfer_seconds")),
            **{
                f"communication_{cause}_seconds": _to_seconds(ns)
                for cause, ns in attribution.communication_causes.items()
            },
        },
    }


def build_call_count_table(attribution: TimeAttribution | None) -> Table:
    """Return the table of kernels whose number of calls per step or span changed."""
    columns: list[TableColumn[CallCountChange]] = [
        TableColumn("kernel", "Kernel", getter=lambda count: count.kernel),
        TableColumn("lost_seconds", "Lost", format_signed_duration, lambda count: _to_seconds(count.delta_ns)),
        TableColumn("before_calls", "Before", _format_call_count, lambda count: round(count.before, 3)),
        TableColumn("after_calls", "After", _format_call_count, lambda count: round(count.after, 3)),
    ]
    title = f"Calls in {'a step' if attribution and attribution.per_step else 'the span'} that changed"
    return build_table("calls", title, columns, attribution.call_counts if attribution else ())


def _format_call_count(average: float) -> str:
    return f"{average:,.1f}".removesuffix(".0")


def build_replacement_table(comparison: Comparison) -> Table:
    """Return the table of kernel sequences that were replaced by others."""
    columns: list[TableColumn[KernelReplacement]] = [
        TableColumn("", "Kernels", getter=format_replacement_title),
        TableColumn("before", getter=lambda replacement: " ".join(replacement.before)),
        TableColumn("after", getter=lambda replacement: " ".join(replacement.after)),
        TableColumn(
            "lost_seconds", "Lost", format_signed_duration, lambda replacement: _to_seconds(replacement.delta_ns)
        ),
        TableColumn(
            "before_avg_seconds", "Before", format_duration, lambda replacement: _to_seconds(replacement.before_ns)
        ),
        TableColumn(
            "after_avg_seconds", "After", format_duration, lambda replacement: _to_seconds(replacement.after_ns)
        ),
        TableColumn("count", "Times", tables.format_count, lambda replacement: round(replacement.occurrences)),
        TableColumn("kind", "Looks like", getter=lambda replacement: replacement.kind),
    ]
    return build_table("replacements", "In the same place", columns, comparison.replacements)


def build_failure_table(comparison: Comparison) -> Table:
    """Return the table of test cases that passed only before."""
    columns: list[TableColumn[FailedTestCase]] = [
        TableColumn("source", getter=lambda failure: failure.source),
        TableColumn("name", "Case", getter=lambda failure: failure.name),
        TableColumn("outcome", "After", getter=lambda failure: failure.outcome),
    ]
    return build_table("stopped_passing", "Passed only before", columns, comparison.failures)


def build_environment_table(comparison: Comparison) -> Table:
    """Return the table of differences between the environments of the two sides."""
    columns: list[TableColumn[EnvironmentDifference]] = [
        TableColumn("fact", "Fact", getter=lambda difference: difference.fact),
        TableColumn("before", "Before", getter=lambda difference: difference.before),
        TableColumn("after", "After", getter=lambda difference: difference.after),
    ]
    return build_table("differences", "The sides also differ", columns, comparison.differences)


def build_result_table(results: list[ResultChange]) -> Table:
    """Return the table of benchmark results, with each one's time before and after, ratio and verdict."""
    columns: list[TableColumn[ResultChange]] = [
        TableColumn(
            "",
            "Result",
            getter=lambda change: format_change_title(change) + format_transition(" (", change.details, ")"),
        ),
        TableColumn("source", getter=lambda change: change.source),
        TableColumn("name", getter=lambda change: change.name),
        TableColumn("variant", getter=lambda change: change.variant),
        TableColumn("before_seconds", "Before", format_duration, lambda change: change.before_seconds),
        TableColumn("after_seconds", "After", format_duration, lambda change: change.after_seconds),
        TableColumn("ratio", "Change", tables.format_change, lambda change: _round_value(change.ratio)),
        TableColumn("verdict", "Verdict", getter=lambda change: change.verdict),
        TableColumn("before_detail", getter=lambda change: change.details and change.details[0]),
        TableColumn("after_detail", getter=lambda change: change.details and change.details[1]),
    ]
    return build_table("results", "Benchmark results", columns, results)


def build_shape_table(comparison: Comparison) -> Table:
    """Return the table of changes by kernel and shape, largest absolute delta first."""
    columns: list[TableColumn[tuple[str, ShapeChange]]] = [
        TableColumn("", "Kernel and shapes", getter=lambda row: f"{row[0]} {row[1].shapes}"),
        TableColumn("kernel", getter=lambda row: row[0]),
        TableColumn("shapes", getter=lambda row: row[1].shapes),
        TableColumn("lost_seconds", "Lost", format_signed_duration, lambda row: _to_seconds(row[1].delta_ns)),
        TableColumn("ratio", "Change", tables.format_change, lambda row: _round_value(row[1].ratio)),
        TableColumn("before_avg_seconds", "Before", format_duration, lambda row: _to_seconds(row[1].before_ns)),
        TableColumn("after_avg_seconds", "After", format_duration, lambda row: _to_seconds(row[1].after_ns)),
    ]
    rows = [(change.name, shape) for change in comparison.kernels for shape in change.shapes]
    rows.sort(key=lambda row: (-round(abs(row[1].delta_ns)), row))
    return build_table("shapes", "The shapes that moved", columns, rows)


def _build_kernel_table(kernels: list[KernelChange]) -> Table:
    """Return the CSV and JSON table with every field of `kernels`."""

    def build_side_columns(name: str, side_index: int) -> list[TableColumn[KernelChange]]:
        """Return the CSV and JSON columns of one side, prefixed with `name`. `side_index` is 0 for before and 1 for
        after.
        """

        def get_side_totals(change: KernelChange) -> KernelSideTotals:
            return (change.before, change.after)[side_index]

        return [
            TableColumn(f"{name}_calls", getter=lambda change: get_side_totals(change).calls),
            TableColumn(f"{name}_total_seconds", getter=lambda change: get_side_totals(change).time_ns / 1e9),
            TableColumn(f"{name}_avg_seconds", getter=lambda change: get_average_seconds(get_side_totals(change))),
            TableColumn(f"{name}_matched_seconds", getter=lambda change: get_side_totals(change).matched_ns / 1e9),
            TableColumn(
                f"{name}_unmatched_shapes", getter=lambda change: get_side_totals(change).unmatched_shape_count
            ),
            TableColumn(f"{name}_blocks", getter=lambda change: change.blocks and change.blocks[side_index]),
            TableColumn(
                f"{name}_counter",
                getter=lambda change: change.counter and _round_value(change.counter.values[side_index]),
            ),
        ]

    columns: list[TableColumn[KernelChange]] = [
        KERNEL_NAME_COLUMN,
        TableColumn("verdict", getter=lambda change: change.verdict),
        TableColumn("ratio", getter=lambda change: _round_value(change.ratio)),
        TableColumn("noise_ratio", getter=lambda change: _round_value(change.margin)),
        TableColumn("lost_seconds", getter=lambda change: change.ratio and _to_seconds(change.delta_ns)),
        TableColumn("mix_ratio", getter=lambda change: _round_value(change.mix_ratio)),
        TableColumn("has_shapes", getter=lambda change: change.has_shapes),
        TableColumn(
            "counter", getter=lambda change: change.counter and "/".join(filter(None, change.counter.counter_key))
        ),
        *build_side_columns("before", 0),
        *build_side_columns("after", 1),
    ]
    return build_table("kernels", "Kernels", columns, kernels)


def format_transition(prefix: str, pair: tuple[str, str] | None, suffix: str = "") -> str:
    """Return `pair` as "before -> after" between `prefix` and `suffix`, or an empty string for None."""
    return f"{prefix}{pair[0]} -> {pair[1]}{suffix}" if pair else ""


def select_top_changes[Judged: (KernelChange, ResultChange)](changes: list[Judged], top: int | None) -> list[Judged]:
    """Return the first `top` of `changes`, followed by every later regression."""
    end = top or len(changes)
    return changes[:end] + [change for change in changes[end:] if change.verdict == "regression"]


def truncate_table(table: Table, top: int | None) -> Table:
    """Return `table` with at most `top` rows, and a note of how many were omitted."""
    return add_truncation_note(table._replace(rows=table.rows[:top]), len(table.rows))


def add_truncation_note(table: Table, total_row_count: int) -> Table:
    """Return `table` with a note of the omitted rows if it has fewer than `total_row_count`."""
    if total_row_count == len(table.rows):
        return table
    note = f"Not shown: {format_quantity(total_row_count - len(table.rows), 'smaller one')}. --top 0 lists all."
    return table._replace(note=f"{note} {table.note}".rstrip())


def get_average_seconds(totals: KernelSideTotals) -> float | None:
    return totals.time_ns / (totals.calls * 10**9) if totals.calls else None


def _to_seconds(nanoseconds: float) -> float:
    return round(nanoseconds) / 1e9


def _round_value(value: float | None) -> float | None:
    return None if value is None else round(value, 6)
