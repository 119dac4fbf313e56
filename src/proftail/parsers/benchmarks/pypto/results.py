"""Converts a PyPTO launch to metric samples, table rows, a JSON record and a timing."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from proftail.common.metrics import MetricSpec
from proftail.common.table import Table, TableColumn
from proftail.parsers.benchmark_result import BenchmarkResult, BenchmarkTiming, MetricSample, ResultRow, create_samples
from proftail.parsers.benchmarks.pypto.join import JoinedLaunch, TaskGroup
from proftail.parsers.benchmarks.pypto.program import MERGE_KINDS

SOURCE = "pypto"
_TOOL = "PyPTO"

_PROGRAM_LABELS = ("program", "simulated", "program_id")
_GROUP_LABELS = ("label", "function", "core_type")


def _define_counter(name: str, help_text: str, labels: tuple[str, ...]) -> MetricSpec:
    return MetricSpec(f"npu_pypto_{name}", "counter", help_text, labels, ("function",), ("simulated",))


def _define_gauge(name: str, help_text: str, labels: tuple[str, ...] = _PROGRAM_LABELS) -> MetricSpec:
    return MetricSpec(f"npu_pypto_{name}", "gauge", help_text, labels)


_TASKS = _define_counter("tasks_total", "PyPTO tasks that ran.", _PROGRAM_LABELS + _GROUP_LABELS)
_TIME = _define_counter("time_seconds_total", "Core time, summed over parallel cores.", _PROGRAM_LABELS + _GROUP_LABELS)
_LAUNCHES = _define_counter("launches_total", "Launches whose timing file was read.", _PROGRAM_LABELS)
_SPAN = _define_gauge("span_seconds", "First start to last end on the AI cores, in the last launch.")
_UTILIZATION = _define_gauge("core_utilization_ratio", "Busy share of the file's AI cores over that span.")
_CLOCK = _define_gauge("clock_hertz", "The tick rate used, and where it came from.", (*_PROGRAM_LABELS, "origin"))
_TIMESTAMP = MetricSpec(
    "npu_pypto_launch_timestamp_seconds",
    "timestamp",
    "When the last launch's files were modified.",
    (*_PROGRAM_LABELS, "path"),
)
METRICS = (_TASKS, _TIME, _LAUNCHES, _TIMESTAMP, _SPAN, _UTILIZATION, _CLOCK)

_TOTALS = (TableColumn("tasks", "Tasks", "count"), TableColumn("total_seconds", "Core us", "microseconds"))
_SPREAD = tuple(TableColumn(f"{name}_seconds", f"{name.title()} us", "microseconds") for name in ("avg", "min", "max"))
_CONTEXT = (TableColumn("program"), TableColumn("simulated"), TableColumn("tick_rate_origin"))
_SUMMARY = Table(
    _TOOL,
    "pypto_launches",
    "Launch",
    (
        TableColumn("program", "Program"),
        *_CONTEXT[1:],
        TableColumn("tasks", "Tasks", "count"),
        TableColumn("span_seconds", "Span us", "microseconds"),
        TableColumn("aicore_lanes", "AI cores", "count"),
        TableColumn("core_utilization_ratio", "Utilization", "percent"),
        TableColumn("ticks_per_us", "Ticks per us", "count"),
    ),
    "Core time, below, is summed over parallel cores, so it may exceed the span.",
)
_TABLES_BY_FIELD = {
    field: Table(
        _TOOL,
        f"pypto_{field}s",
        f"Tasks by {heading.lower()}",
        (*_CONTEXT, TableColumn(field, heading), *_TOTALS, *_SPREAD),
    )
    for field, heading in zip(_GROUP_LABELS, ("Label", "Function", "Core type"), strict=True)
}
_CALLS = Table(
    _TOOL,
    "pypto_calls",
    "Calls",
    (
        *_CONTEXT,
        TableColumn("root_hash"),
        TableColumn("root_function"),
        TableColumn("opmagic", "Call"),
        TableColumn("label", "Label"),
        TableColumn("function"),
        TableColumn("function_magic", "Function magic"),
        *_TOTALS,
        *(column._replace(heading="") for column in _SPREAD),
        TableColumn("merges", "hashOrder (subgraphs)"),
        TableColumn("operands", "Operands"),
    ),
)


def build_result(
    launch: JoinedLaunch, fingerprint: bytes, name_source: str = "the topology or program.json"
) -> BenchmarkResult:
    """Return the result for `launch`. `name_source` names the files that label tasks, for the note on missing ones."""
    labels = (launch.program, "true" if launch.simulated else "false", launch.program_id)
    summary = {
        "program": launch.program,
        "program_id": launch.program_id,
        "simulated": launch.simulated,
        "ticks_per_us": launch.rate.ticks_per_us,
        "tick_rate_origin": launch.rate.origin,
        "tasks": sum(group.tasks for group in launch.groups),
        "undescribed_tasks": launch.undescribed_tasks,
        "hub_records": launch.hub_records,
        "topology_rows_without_timing": launch.topology_rows_without_timing,
        "aicore_lanes": launch.aicore_lanes,
        "span_seconds": launch.span_seconds,
        "core_utilization_ratio": launch.core_utilization_ratio,
    }
    lists = {f"{field}s": _summarize_by(launch, field) for field in _GROUP_LABELS}
    lists["calls"] = _summarize_calls(launch)
    variant = "simulated span" if launch.simulated else "span"
    return BenchmarkResult(
        SOURCE,
        labels,
        _build_samples(launch, labels),
        list(_build_rows({**summary, "simulated": labels[1]}, lists)),
        summary | lists,
        [BenchmarkTiming(launch.program, variant, launch.span_seconds)] if launch.span_seconds else [],
        list(_build_notes(launch, name_source)),
        fingerprint,
    )


def _group_by(groups: list[TaskGroup], *fields: str) -> dict[tuple[Any, ...], list[TaskGroup]]:
    """Group `groups` by the values of `fields`, in descending order of total time."""
    groups_by_key = defaultdict(list)
    for group in groups:
        groups_by_key[tuple(getattr(group, field) for field in fields)].append(group)
    return dict(sorted(groups_by_key.items(), key=lambda item: -sum(group.total for group in item[1])))


def _summarize_by(launch: JoinedLaunch, field: str) -> list[dict[str, Any]]:
    grouped = _group_by(launch.groups, field).items()
    return [{field: value, **launch.summarize_groups(groups)} for (value,), groups in grouped]


def _summarize_calls(launch: JoinedLaunch) -> list[dict[str, Any]]:
    grouped = _group_by(launch.groups, "site_id").values()
    return [groups[0].call | launch.summarize_groups(groups) for groups in grouped if groups[0].call]


def _build_samples(launch: JoinedLaunch, labels: tuple[str, ...]) -> list[MetricSample]:
    """Return the metric samples of `launch` with `labels`: its span, utilization and clock, and its totals by task
    group.
    """
    samples = create_samples(
        (_LAUNCHES, labels, 1),
        (_TIMESTAMP, labels, 0),
        (_SPAN, labels, launch.span_seconds),
        (_UTILIZATION, labels, launch.core_utilization_ratio),
        (_CLOCK, (*labels, launch.rate.origin), (launch.rate.ticks_per_us or 0) * 1e6 or None),
    )
    for names, groups in _group_by(launch.groups, *_GROUP_LABELS).items():
        sums = launch.summarize_groups(groups)
        samples += create_samples(
            (_TASKS, labels + names, sums["tasks"]), (_TIME, labels + names, sums["total_seconds"])
        )
    return samples


def _build_rows(summary: dict[str, Any], lists: dict[str, list[dict[str, Any]]]) -> Iterator[ResultRow]:
    """Yield the table rows of a launch: its `summary`, its totals by each field, and its calls."""
    yield ResultRow(_SUMMARY, summary)
    context = {column.key: summary[column.key] for column in _CONTEXT}
    for field, table in _TABLES_BY_FIELD.items():
        for sums in lists[f"{field}s"]:
            yield ResultRow(table, {**context, **sums, field: sums[field] or "(none)"})
    for call in lists["calls"]:
        operands = " -> ".join(", ".join(map(_format_operand, call[s])) for s in ("inputs", "outputs"))
        texts = {"label": call["label"] or "(none)", "merges": _format_merges(call["hash_order"])}
        yield ResultRow(_CALLS, {**context, **call, **texts, "operands": operands}, call["root_function"])


def _format_operand(operand: dict[str, Any]) -> str:
    shape = "?" if operand["shape"] is None else "x".join(map(str, operand["shape"]))
    return f"{operand['dtype'] or '?'}[{shape}] {operand['mem'] or '?'}"


def _format_merges(orders: dict[str, Any]) -> str | None:
    texts = [
        f"{kind} {order['hash_order']} ({order['subgraph_count'] or '?'})"
        for kind in MERGE_KINDS
        if (order := orders.get(kind))
    ]
    return ", ".join(texts) or None


def _build_notes(launch: JoinedLaunch, name_source: str) -> Iterator[str]:
    """Yield notes on simulated times, an unknown tick rate, and tasks that the file `name_source` does not describe."""
    if launch.simulated:
        yield "These times are simulated, not measured."
    if launch.rate.origin == "unknown":
        yield (
            "The tick rate is unknown, so there are no times. "
            "Set --pypto-ticks-per-us to 50 for Atlas A2 and A3, or to 1000 for Ascend 950."
        )
    if launch.undescribed_tasks:
        yield (
            f"{launch.undescribed_tasks} tasks have no label or function: {name_source} is missing or does "
            f"not list them."
        )
