"""The device, step, idle gap, host call and advice tables of `report`."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from proftail.aggregation.core.config import AggregatorOptions
from proftail.aggregation.core.timeline import TimeBreakdown
from proftail.aggregation.offline.advice import Advice
from proftail.aggregation.offline.devices import DeviceKey, DeviceRow, DeviceStep
from proftail.aggregation.offline.gaps import GapRow
from proftail.aggregation.offline.host_calls import HostCallRow
from proftail.common.table import Table, TableColumn, build_table
from proftail.exporters.reports import tables
from proftail.exporters.reports.rank_tables import MAX_LISTED_RANKS
from proftail.exporters.reports.tables import format_quantity
from proftail.parsers.batch import ExecutionKind

_MAX_STRAGGLER_NOTES = 3
_STRAGGLER_CAVEATS = {
    "no_shapes": " Shapes are not recorded, so it may only have had larger batches.",
    "varying_work": " Their work depends on tensor values, so it may only have had more of it.",
}
_IDLE_CAUSE_LABELS = {
    "host": "waiting for the host to launch",
    "queued": "with the next task already launched",
    "unknown": "with no launch time to tell why",
}


def build_device_table(devices: list[DeviceRow], top: int | None = None) -> Table:
    """Return the table of each device's time breakdown and totals, with a note on each straggler.

    With `top` and over `MAX_LISTED_RANKS` devices, only stragglers and those that communicate least have a row.
    """

    def build_total_columns(name: str, kind: ExecutionKind) -> list[TableColumn[DeviceRow]]:
        return [
            TableColumn(f"{name}_calls", getter=lambda row: row.totals[kind].calls),
            TableColumn(f"{name}_seconds", getter=lambda row: row.totals[kind].time_ns / 1e9),
        ]

    format_device = _create_device_formatter([row.key for row in devices])
    columns: list[TableColumn[DeviceRow]] = [
        TableColumn("", "Device", getter=lambda row: format_device(row.key)),
        TableColumn("workload", getter=lambda row: row.key.workload),
        TableColumn("job_id", getter=lambda row: row.key.job_id or None),
        TableColumn("device", getter=lambda row: row.key.device),
        TableColumn("rank", getter=lambda row: row.key.rank),
        TableColumn("chip", "Chip", getter=lambda row: row.key.chip or None),
        TableColumn(
            "profiled_seconds", "Span ms", tables.format_milliseconds, lambda row: row.split.profiled_ns / 1e9 or None
        ),
        *_build_breakdown_columns(
            _get_device_breakdown, TableColumn("", "Waiting", tables.format_percent, _get_waiting_share)
        ),
        *build_total_columns("kernel", ExecutionKind.KERNEL),
        *build_total_columns("collective", ExecutionKind.COLLECTIVE),
        *build_total_columns("unattributed", ExecutionKind.UNATTRIBUTED),
        TableColumn("steps", "Steps", tables.format_count, lambda row: row.totals[ExecutionKind.STEP].calls or None),
        TableColumn("step_avg_seconds", "Step ms", tables.format_milliseconds, _get_average_step_seconds),
        TableColumn("straggler_ratio", "Vs peers", tables.format_ratio, lambda row: row.straggler_ratio),
        TableColumn("straggler", getter=lambda row: _is_straggler(row) if row.straggler_ratio else None),
        *_build_cause_columns(_get_device_breakdown),
        TableColumn("inferred_steps", getter=lambda row: row.inferred_steps),
        TableColumn("clock_ratio", "Clock", tables.format_percent, lambda row: row.clock_ratio),
        TableColumn("run", getter=lambda row: row.key.run or None),
        TableColumn("waiting_seconds", getter=lambda row: row.waiting_ns / 1e9),
        TableColumn("straggler_evidence", getter=lambda row: row.straggler_evidence),
        TableColumn("host", getter=lambda row: row.key.host or None),
        TableColumn("pod", getter=lambda row: row.key.pod or None),
    ]
    stragglers, device_count = list(filter(_is_straggler, devices)), len(devices)
    if top and device_count > MAX_LISTED_RANKS:
        devices = sorted(devices, key=lambda row: (not _is_straggler(row), row.split.communication_ns))
        devices = devices[: min(top, MAX_LISTED_RANKS)]
    notes = [
        f"Device {format_device(row.key)} is a straggler: its kernels take "
        f"{(row.straggler_ratio or 1) - 1:.0%} longer than on the other devices."
        + _STRAGGLER_CAVEATS.get(row.straggler_evidence or "", "")
        for row in stragglers
    ]
    if len(notes) > _MAX_STRAGGLER_NOTES:
        notes = [f"{len(notes):,} devices are stragglers: see the column Vs peers."]
    if device_count > len(devices):
        notes.append(tables.format_truncation_note(device_count - len(devices), "device"))
    notes.append("Comm: communication that no compute overlaps. Host, Queued: parts of Idle.")
    if any(row.waiting_ns for row in devices):
        notes.append("Waiting: the part of Compute in kernels that also wait for peers.")
    return build_table("devices", "Where the devices' time went", columns, devices, " ".join(notes))


def build_step_table(steps: Sequence[DeviceStep], top: int | None = None) -> Table:
    """Return the table of the first `top` of `steps`, with their time breakdowns."""
    format_device = _create_device_formatter([device_step.key for device_step in steps])
    run_numbers = {run: index + 1 for index, run in enumerate(dict.fromkeys(device_step.run for device_step in steps))}
    has_several_runs = len({device_step.key for device_step in steps}) < len(
        {(device_step.key, device_step.run) for device_step in steps}
    )
    columns: list[TableColumn[DeviceStep]] = [
        TableColumn("", "Device", getter=lambda device_step: format_device(device_step.key)),
        TableColumn(
            "",
            "Run",
            tables.format_count,
            lambda device_step: run_numbers[device_step.run] if has_several_runs else None,
        ),
        TableColumn("device", getter=lambda device_step: device_step.key.device),
        TableColumn("step", "Step", str, lambda device_step: device_step.step.number),
        TableColumn("inferred", getter=lambda device_step: device_step.step.inferred),
        TableColumn("seconds", "Time ms", tables.format_milliseconds, _get_step_seconds),
        TableColumn("kernel_calls", "Kernels", tables.format_count, lambda device_step: device_step.step.kernel_calls),
        *_build_breakdown_columns(_get_step_breakdown),
        *_build_cause_columns(_get_step_breakdown),
        TableColumn("", "From", getter=lambda device_step: "inferred" if device_step.step.inferred else "marks"),
        TableColumn("start_timestamp_seconds", getter=lambda device_step: device_step.step.start_ns / 1e9 or None),
        TableColumn("workload", getter=lambda device_step: device_step.key.workload),
        TableColumn("rank", getter=lambda device_step: device_step.key.rank),
        TableColumn("run", getter=lambda device_step: device_step.run),
        TableColumn("host", getter=lambda device_step: device_step.key.host or None),
        TableColumn("pod", getter=lambda device_step: device_step.key.pod or None),
    ]
    return build_table("steps", "Steps", columns, steps[:top], _format_truncation_note(steps, top, "later step"))


def build_gap_table(gaps: Sequence[GapRow], top: int | None = None) -> Table:
    """Return the table of the first `top` of `gaps`, with the idle time by cause."""

    def build_cause_columns(name: str, get_ns: Callable[[GapRow], int]) -> list[TableColumn[GapRow]]:
        """Return the columns of the idle cause `name`: seconds for CSV and JSON, and a percentage for text."""
        return [
            TableColumn(f"{name}_seconds", getter=lambda gap: get_ns(gap) / 1e9),
            TableColumn(
                "",
                name.title(),
                tables.format_percent,
                lambda gap: get_ns(gap) / gap.idle_ns if gap.host_ns + gap.queued_ns else None,
            ),
        ]

    columns: list[TableColumn[GapRow]] = [
        TableColumn("", "Between", getter=lambda gap: f"{gap.previous.kernel} -> {gap.following.kernel}"),
        TableColumn("previous_kernel", getter=lambda gap: gap.previous.kernel),
        TableColumn("next_kernel", getter=lambda gap: gap.following.kernel),
        TableColumn("idle_seconds", "Idle ms", tables.format_milliseconds, lambda gap: gap.idle_ns / 1e9),
        TableColumn("count", "Gaps", tables.format_count, lambda gap: gap.gaps),
        *build_cause_columns("host", lambda gap: gap.host_ns),
        *build_cause_columns("queued", lambda gap: gap.queued_ns),
        TableColumn("host_call", "Host call", getter=lambda gap: "none" if gap.host_call == "" else gap.host_call),
    ]
    has_gap_outside_runtime = any(gap.host_call == "" for gap in gaps[:top])
    note = "none: the host was mostly outside the runtime, as in Python or the framework." * has_gap_outside_runtime
    return build_table("gaps", "The costliest idle gaps", columns, gaps[:top], note)


def build_host_call_table(calls: Sequence[HostCallRow], top: int | None = None) -> Table:
    """Return the table of the first `top` host `calls`, with a note about the omitted ones."""
    columns: list[TableColumn[HostCallRow]] = [
        TableColumn("level", "Level", getter=lambda row: row.level),
        TableColumn("api", "Host call", getter=lambda row: row.api),
        TableColumn("calls", "Calls", tables.format_count, lambda row: row.calls),
        TableColumn("total_seconds", "Total ms", tables.format_milliseconds, lambda row: row.time_ns / 1e9),
        TableColumn("avg_seconds", "Avg us", tables.format_microseconds, lambda row: row.time_ns / (row.calls * 10**9)),
    ]
    note = f"Levels nest, so their times do not add up. {_format_truncation_note(calls, top, 'cheaper call')}".strip()
    return build_table("host_calls", "Host calls by total time", columns, calls[:top], note)


def build_advice_table(advice: Sequence[Advice], format_list: Callable[[Sequence[Any]], Any]) -> Table:
    """Return the CSV and JSON table of `advice`. `format_list` converts op types and ranks to a cell."""
    columns: list[TableColumn[Advice]] = [
        TableColumn("kind", getter=lambda item: item.kind),
        TableColumn("title", getter=lambda item: item.title),
        TableColumn("text", getter=_format_advice_text),
        TableColumn("seconds", getter=lambda item: item.time_ns / 1e9),
        TableColumn("count", getter=lambda item: item.calls),
        TableColumn("op_types", getter=lambda item: format_list(item.op_types)),
        TableColumn("cause", getter=lambda item: item.cause and item.cause.value),
        TableColumn("ranks", getter=lambda item: format_list(item.ranks)),
        TableColumn("step_ratio", getter=lambda item: item.step_share),
    ]
    return build_table("advice", "", columns, advice)


def describe_advice(advice: Sequence[Advice], total_ns: int, top: int | None) -> list[str]:
    """Return the paragraphs for the first `top` items of `advice`, with their times as shares of `total_ns`."""
    if not advice:
        return ["Nothing to advise: no rule finds 1% of the time at stake."]
    items = [
        f"{number}. {item.title}: {_format_milliseconds(item.time_ns)}, {item.time_ns / total_ns:.0%}. "
        + _format_advice_text(item)
        for number, item in enumerate(advice[:top], 1)
    ]
    heading = "What to try first, by the time at stake (items can overlap)"
    return [heading, *items, _format_truncation_note(advice, top, "smaller item")]


def describe_steps(steps: Sequence[DeviceStep]) -> str:
    """Return a sentence on the mean step time, or an empty string unless `steps` belong to exactly one job."""
    by_device = defaultdict(list)
    for device_step in steps:
        by_device[device_step.key].append(device_step)
    if len({key.job for key in by_device}) != 1:
        return ""
    seconds = list(map(_get_step_seconds, steps))
    minimum, mean, maximum = map(tables.format_milliseconds, (min(seconds), statistics.fmean(seconds), max(seconds)))
    range_text = f" on average ({minimum} to {maximum})" * (minimum != maximum)
    origins = sorted({"inferred" if device_step.step.inferred else "marked" for device_step in steps})
    count = format_quantity(len(steps), f"{' or '.join(origins)} step")
    devices_text = f" on {len(by_device)} devices" * (len(by_device) > 1)
    return f"A step takes {mean} ms{range_text}, over {count}{devices_text}."


def describe_idle_time(breakdown: TimeBreakdown) -> str:
    """Return a sentence on the idle time and its causes of at least 1%, or an empty string without idle time."""
    if not breakdown.idle_ns:
        return ""
    causes = sorted(breakdown.idle_causes.items(), key=lambda item: -item[1])
    parts = [
        f"{_format_milliseconds(time_ns)} {_IDLE_CAUSE_LABELS[cause]}"
        for cause, time_ns in causes
        if time_ns >= breakdown.idle_ns / 100
    ]
    share = f"{breakdown.idle_ns / breakdown.profiled_ns:.0%} of {_format_milliseconds(breakdown.profiled_ns)}"
    return f"Idle for {share}: {', and '.join(parts)}."


def _build_breakdown_columns[Item](
    get_breakdown: Callable[[Item], TimeBreakdown | None], *after_communication: TableColumn[Item]
) -> list[TableColumn[Item]]:
    """Return the columns of a time breakdown: seconds for CSV and JSON, and shares of the span for text."""

    def build_share_column(
        heading: str, get_ns: Callable[[TimeBreakdown], int], is_cause: bool = False
    ) -> TableColumn[Item]:
        """Return a column of `get_ns` as a share of the profiled time. With `is_cause`, it is empty if no idle cause is
        known.
        """

        def get_share(item: Item) -> float | None:
            breakdown = get_breakdown(item) or TimeBreakdown()
            is_known = breakdown.host_ns + breakdown.queued_ns if is_cause else breakdown.profiled_ns
            return get_ns(breakdown) / breakdown.profiled_ns if is_known else None

        return TableColumn("", heading, tables.format_percent, get_share)

    return [
        _build_seconds_column("compute_seconds", get_breakdown, lambda breakdown: breakdown.compute_ns),
        _build_seconds_column("communication_seconds", get_breakdown, lambda breakdown: breakdown.communication_ns),
        _build_seconds_column("idle_seconds", get_breakdown, lambda breakdown: breakdown.idle_ns),
        build_share_column("Compute", lambda breakdown: breakdown.compute_ns),
        build_share_column("Comm", lambda breakdown: breakdown.communication_ns),
        *after_communication,
        build_share_column("Idle", lambda breakdown: breakdown.idle_ns),
        build_share_column("Host", lambda breakdown: breakdown.host_ns, is_cause=True),
        build_share_column("Queued", lambda breakdown: breakdown.queued_ns, is_cause=True),
    ]


def _build_cause_columns[Item](get_breakdown: Callable[[Item], TimeBreakdown | None]) -> list[TableColumn[Item]]:
    """Return the CSV and JSON columns of the idle time by cause."""
    return [
        _build_seconds_column("idle_host_seconds", get_breakdown, lambda breakdown: breakdown.host_ns),
        _build_seconds_column("idle_queued_seconds", get_breakdown, lambda breakdown: breakdown.queued_ns),
        _build_seconds_column(
            "idle_unknown_seconds", get_breakdown, lambda breakdown: breakdown.idle_causes["unknown"]
        ),
    ]


def _build_seconds_column[Item](
    key: str, get_breakdown: Callable[[Item], TimeBreakdown | None], get_ns: Callable[[TimeBreakdown], int]
) -> TableColumn[Item]:
    return TableColumn(key, getter=lambda item: get_ns(breakdown) / 1e9 if (breakdown := get_breakdown(item)) else None)


def _get_device_breakdown(row: DeviceRow) -> TimeBreakdown:
    return row.split


def _get_step_breakdown(row: DeviceStep) -> TimeBreakdown | None:
    return row.step.split


def _format_advice_text(item: Advice) -> str:
    return f"{item.evidence} Try {item.remedy}."


def _format_milliseconds(time_ns: int) -> str:
    return f"{tables.format_milliseconds(time_ns / 1e9)} ms"


def _format_truncation_note(items: Sequence[Any], top: int | None, noun: str) -> str:
    return tables.format_truncation_note(len(items) - len(items[:top]), noun)


def _get_step_seconds(device_step: DeviceStep) -> float:
    return (device_step.step.end_ns - device_step.step.start_ns) / 1e9


def _get_waiting_share(row: DeviceRow) -> float | None:
    return row.waiting_ns / row.split.profiled_ns if row.waiting_ns and row.split.profiled_ns else None


def _get_average_step_seconds(row: DeviceRow) -> float | None:
    step_count, time_ns = row.totals[ExecutionKind.STEP]
    return time_ns / (step_count * 10**9) if step_count else None


def _is_straggler(row: DeviceRow) -> bool:
    return (row.straggler_ratio or 0) >= AggregatorOptions.straggler_ratio


def _create_device_formatter(keys: Sequence[DeviceKey]) -> Callable[[DeviceKey], str]:
    """Return a function that formats a device's id, with the rank, host, job or run that distinguishes it in `keys`."""
    has_several_jobs = len({(key.workload, key.namespace, key.job_id) for key in keys}) > 1
    devices_without_rank = {key.device for key in keys if key.rank is None}
    short_run_paths = tables.shorten_paths(key.run for key in keys)

    def format_device(key: DeviceKey) -> str:
        """Return the device id, qualified by the rank, location, job and run where they distinguish it."""
        parts = [str(key.device)]
        if key.rank is not None and (key.rank != key.device or key.device in devices_without_rank):
            parts.append(f"(rank {key.rank})")
        if key.location:
            parts.append(f"on {key.location}")
        if has_several_jobs:
            parts.append(" ".join(filter(None, ("of", key.workload, key.namespace, key.job_id))))
        if key.run:
            parts.append(f"in {short_run_paths[key.run]}")
        return " ".join(parts)

    return format_device
