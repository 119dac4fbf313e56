"""The kernel, bound and collective tables of `report`."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from proftail.aggregation.offline.devices import DeviceRow
from proftail.aggregation.offline.kernel_summary import Grouping, KernelRanking, KernelSummaryRow
from proftail.common.table import Table, TableColumn, build_table
from proftail.exporters.reports import tables
from proftail.exporters.reports.tables import format_quantity
from proftail.parsers.batch import ExecutionKind
from proftail.parsers.roles import KernelRole

_GROUPING_NOUNS = {"kernel": "kernel", "op-type": "op type", "shape": "shape", "run": "kernel"}
_ROLE_NAMES = {
    KernelRole.STEADY: "steady",
    KernelRole.VARYING: "varying",
    KernelRole.EXPERT: "expert",
    KernelRole.WAITING: "waiting",
}
_PIPE_HEADINGS = {
    "mac": "MAC",
    "vec": "Vec",
    "scalar": "Scalar",
    "mte1": "MTE1",
    "mte2": "MTE2",
    "mte3": "MTE3",
    "fixpipe": "FixPipe",
}
_NO_BOUND_NOTE = "no unit: none is near its limit, so the kernel is too small or its pipes wait for each other."
_ATTENTION_MASK_NOTE = "Attention's TFLOP/s count masked work too."

_LATENCY_COLUMNS: list[TableColumn[KernelSummaryRow]] = [
    TableColumn("total_seconds", "Total ms", tables.format_milliseconds, lambda row: row.time_ns / 1e9),
    TableColumn("calls", "Calls", tables.format_count, lambda row: row.calls),
    TableColumn("avg_seconds", "Avg us", tables.format_microseconds, lambda row: row.time_ns / (row.calls * 10**9)),
    TableColumn("min_seconds", getter=lambda row: row.min_ns / 1e9),
    TableColumn("p50_seconds", "p50 us", tables.format_microseconds, lambda row: row.p50_ns / 1e9),
    TableColumn("p99_seconds", "p99 us", tables.format_microseconds, lambda row: row.p99_ns / 1e9),
    TableColumn("max_seconds", "Max us", tables.format_microseconds, lambda row: row.max_ns / 1e9),
]
_UTILIZATION_COLUMNS: list[TableColumn[KernelSummaryRow]] = [
    TableColumn("cube_utilization_ratio", "Cube util", tables.format_percent, lambda row: row.cube_utilization),
    TableColumn("memory_bound_ratio", "Mem bound", tables.format_ratio, lambda row: row.memory_bound),
    TableColumn("flops_per_second", "TFLOP/s", tables.format_tera, lambda row: row.flops_per_second),
]
_THROUGHPUT_COLUMNS: list[TableColumn[KernelSummaryRow]] = [
    TableColumn("peak_ratio", "Of peak", tables.format_percent, lambda row: row.peak_ratio),
    TableColumn("bytes_per_second", "GB/s", tables.format_giga, lambda row: row.bytes_per_second),
    TableColumn("core_imbalance_ratio", "Imbalance", tables.format_ratio, lambda row: _get_core_imbalance(row)),
]


def build_kernel_table(ranking: KernelRanking, grouping: Grouping) -> Table:
    """Return the table of every field of each kernel group. Text output shows its times; `build_bound_table` shows the
    rest.
    """
    columns: list[TableColumn[KernelSummaryRow]] = [
        _build_name_column(ranking, grouping),
        TableColumn("kernel", getter=lambda row: row.name.kernel or None),
        TableColumn("op_type", getter=lambda row: row.name.op_type),
        TableColumn("task_type", getter=lambda row: row.name.task_type or None),
        TableColumn("shapes", getter=lambda row: (grouping == "shape" and row.detail) or None),
        _build_share_column(ranking),
        *_LATENCY_COLUMNS,
        *(column._replace(heading="") for column in _UTILIZATION_COLUMNS),
        TableColumn("bound_by", getter=lambda row: row.bound.unit or None),
        TableColumn("saturated", getter=lambda row: row.bound.saturated if row.bound.unit else None),
        *(TableColumn(f"{pipe}_ratio", getter=_create_pipe_ratio_getter(pipe)) for pipe in _PIPE_HEADINGS),
        *(column._replace(heading="") for column in _THROUGHPUT_COLUMNS),
        TableColumn("run", getter=lambda row: row.detail if grouping == "run" else None),
        TableColumn("role", getter=lambda row: _ROLE_NAMES[row.role]),
        TableColumn("", "Note", getter=lambda row: "waits for peers" if row.role is KernelRole.WAITING else None),
    ]
    noun = _GROUPING_NOUNS[grouping]
    title = f"{noun.capitalize()}s by total time"
    return build_table("kernels", title, columns, ranking.rows, _format_truncation_note(ranking, noun))


def build_bound_table(ranking: KernelRanking, grouping: Grouping) -> Table:
    """Return the text table of pipe ratios, throughput and the bounding unit, for the groups that have any."""
    rows = [
        row
        for row in ranking.rows
        if any(column.get_cell(row) for column in _UTILIZATION_COLUMNS + _THROUGHPUT_COLUMNS) or row.bound.unit
    ]
    columns: list[TableColumn[KernelSummaryRow]] = [
        _build_name_column(ranking, grouping),
        *(
            TableColumn("", header, _format_whole_percent, _create_pipe_ratio_getter(pipe))
            for pipe, header in _PIPE_HEADINGS.items()
        ),
        *_UTILIZATION_COLUMNS,
        *_THROUGHPUT_COLUMNS,
        TableColumn("", "Bound by", getter=_describe_bound),
    ]
    notes = [
        note
        for note, applies in (
            (_NO_BOUND_NOTE, lambda row: row.bound.unit and not row.bound.is_near_saturation),
            (_ATTENTION_MASK_NOTE, lambda row: row.flops_per_second and "Attention" in row.name.op_type),
        )
        if any(map(applies, rows))
    ]
    return build_table("", "What bounds them", columns, rows, " ".join(notes))


def build_collective_table(ranking: KernelRanking) -> Table:
    """Return the table of latencies and payload by collective and group."""
    columns: list[TableColumn[KernelSummaryRow]] = [
        TableColumn("op", "Collective", getter=lambda row: row.name.op_type),
        TableColumn("group", "Group", getter=lambda row: row.detail or None),
        *_LATENCY_COLUMNS,
        TableColumn("bytes", "MB", lambda size: tables.format_decimal(size / 1e6), _get_payload_bytes),
        TableColumn("group_name", "Group name", getter=lambda row: row.group_name or None),
    ]
    note = _format_truncation_note(ranking, "collective")
    return build_table("collectives", "Collectives, waiting included", columns, ranking.rows, note)


def format_headline(devices: list[DeviceRow]) -> str:
    """Return the total kernel calls and time of `devices` as text, or an empty string without devices."""
    if not devices:
        return ""
    calls, time = _sum_calls(devices, ExecutionKind.KERNEL)
    sentence = f"{format_quantity(calls, 'kernel call')} took {time} on {format_quantity(len(devices), 'device')}."
    unattributed = describe_unattributed_tasks(devices)
    return f"{sentence} Not among them: {unattributed}." if unattributed else sentence


def describe_unattributed_tasks(devices: list[DeviceRow]) -> str:
    """Return the count and time of the unattributed tasks as text, or an empty string if there are none."""
    calls, time = _sum_calls(devices, ExecutionKind.UNATTRIBUTED)
    tasks = format_quantity(calls, "unattributed task")
    return f"{tasks} ({time}), which the device ran but no host record describes" if calls else ""


def build_kernel_records(ranking: KernelRanking, grouping: Grouping) -> list[dict[str, Any]]:
    """Return the rows of `build_kernel_table` as JSON records, each with all of its collected counters."""
    records = tables.build_records(build_kernel_table(ranking, grouping))
    for record, row in zip(records, ranking.rows, strict=True):
        record["counters"] = [
            {"family": counter_key.family, "core": counter_key.core, "name": counter_key.name, "value": value}
            for counter_key, value in row.measures.items()
        ]
    return records


def _sum_calls(devices: list[DeviceRow], kind: ExecutionKind) -> tuple[int, str]:
    """Return the number of calls of `kind` on `devices`, and their total time as text."""
    time = tables.format_milliseconds(sum(row.totals[kind].time_ns for row in devices) / 1e9)
    return sum(row.totals[kind].calls for row in devices), f"{time} ms"


def _build_name_column(ranking: KernelRanking, grouping: Grouping) -> TableColumn[KernelSummaryRow]:
    """Return a single text column that identifies each group, so that a narrow terminal wraps only one column."""
    names = {row.name for row in ranking.rows}
    counts_by_kernel = Counter(name.kernel for name in names)
    counts_by_op_type = Counter((name.kernel, name.op_type) for name in names)
    short_run_paths = tables.shorten_paths(row.detail for row in ranking.rows if grouping == "run")

    def format_name(row: KernelSummaryRow) -> str:
        """Return the kernel name with the qualifiers and detail that distinguish `row`, or its op type if it has no
        name.
        """
        kernel, op_type, task_type = row.name
        is_cpu = task_type == "AI_CPU"
        if not kernel:
            return op_type + " (AI_CPU)" * is_cpu
        # Kernels with the same name are qualified by the op type or task type that differs.
        qualifiers = [op_type] * (counts_by_kernel[kernel] > counts_by_op_type[kernel, op_type])
        qualifiers += [task_type] * (counts_by_op_type[kernel, op_type] > 1 or is_cpu)
        detail = f"in {short_run_paths[row.detail]}" if grouping == "run" else row.detail
        return " ".join(filter(None, [kernel, f"({', '.join(qualifiers)})" * bool(qualifiers), detail]))

    header = "Kernel and shapes" if grouping == "shape" else _GROUPING_NOUNS[grouping].capitalize()
    return TableColumn("", header, getter=format_name)


def _build_share_column(ranking: KernelRanking) -> TableColumn[KernelSummaryRow]:
    total_ns = ranking.time_ns
    return TableColumn(
        "share_ratio", "Share", tables.format_percent, lambda row: row.time_ns / total_ns if total_ns else None
    )


def _format_truncation_note(ranking: KernelRanking, noun: str) -> str:
    return tables.format_truncation_note(ranking.group_count - len(ranking.rows), f"cheaper {noun}")


def _get_core_imbalance(row: KernelSummaryRow) -> float | None:
    """Return the imbalance ratio of the core type that took longest, or None if it is unknown."""
    return next((value for counter_key, value in row.measures.items() if counter_key.family == "imbalance"), None)


def _create_pipe_ratio_getter(pipe: str) -> Callable[[KernelSummaryRow], float | None]:
    """Return a getter for the ratio of `pipe`. For a kernel that uses both core types, it returns the higher ratio."""
    return lambda row: max(
        (
            value
            for counter_key, value in row.measures.items()
            if (counter_key.family, counter_key.name) == ("pipe", pipe)
        ),
        default=None,
    )


def _format_whole_percent(share: float) -> str:
    """Format `share` as a percentage rounded down, so that a pipe just below its threshold does not appear to reach
    it.
    """
    return f"{int(share * 100 + 1e-6)}%"


def _describe_bound(row: KernelSummaryRow) -> str | None:
    unit, saturated, near = row.bound
    return None if not unit else unit if saturated else f"near {unit}" if near else "no unit"


def _get_payload_bytes(row: KernelSummaryRow) -> int | None:
    return row.payload_bytes or None
