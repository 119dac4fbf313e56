"""The screen of one kernel in `proftail top`."""

from rich.console import Group, RenderableType
from rich.text import Text

from proftail.common.escaping import escape_unprintable
from proftail.exporters.http.responses import KernelJson, KernelResponse, SignatureJson, StatusResponse
from proftail.exporters.reports import tables
from proftail.exporters.reports.top_columns import (
    ALERT_STYLE,
    KERNEL_COLUMNS,
    ScreenColumn,
    describe_bound,
    format_number,
    format_time_span,
    render_line,
    render_sparkline,
    render_table,
)

_MAX_SHAPES = 5
_SHAPE_COLUMNS: tuple[ScreenColumn[SignatureJson], ...] = (
    ScreenColumn("Inputs", lambda shape: render_line(" ".join(shape.inputs) or "-"), is_left_aligned=True),
    ScreenColumn("Calls", lambda row: format_number(row.calls, tables.format_count)),
    ScreenColumn("Typical us", lambda row: format_number(row.typical_seconds, tables.format_microseconds)),
    ScreenColumn("Baseline us", lambda row: format_number(row.baseline_seconds, tables.format_microseconds)),
    ScreenColumn("Reference us", lambda row: format_number(row.reference_seconds, tables.format_microseconds), 100),
)
_DEVICE_COLUMN: ScreenColumn[KernelJson] = ScreenColumn(
    "Device", lambda row: render_line(row.devices[0]), is_left_aligned=True
)


def render_kernel(status: StatusResponse, detail: KernelResponse, width: int) -> RenderableType:
    """Return the screen of the kernel in `detail`, for a terminal of `width` columns."""
    kernel, device = detail.kernel, detail.device
    device_row = next(row for row in detail.devices if row.devices == [device])
    subtitle_parts = (f"device {device}", kernel.workload, kernel.op_type, kernel.task_type)
    parts: list[RenderableType] = [render_line(kernel.kernel, "bold"), render_line(", ".join(subtitle_parts))]
    if device_row.stale:
        last_timestamp = device_row.last_kernel_timestamp
        age = (
            f"data from {format_time_span(status.time - last_timestamp)} ago" if last_timestamp else "its last figures"
        )
        parts.append(render_line(f"It has not run lately: {age}.", "yellow"))
    for finding in (*status.findings, *status.past_findings):
        if (finding.workload, finding.kernel_id) == (kernel.workload, kernel.id):
            parts.append(Text(escape_unprintable(f"{finding.text}. {finding.explanation}"), ALERT_STYLE))
    if ratios := [window.slowdown_ratio for window in detail.history]:
        history = render_sparkline(ratios[-(width - 30) :], device_row.slow_devices)
        parts.append(Text.assemble("vs base, window by window: ", history))
    if pipes := [counter for counter in detail.counters if counter.family == "pipe"]:
        sorted_pipes = sorted(pipes, key=lambda pipe: -pipe.value)
        shares = ", ".join(f"{pipe.core} {pipe.name} {pipe.value:.0%}" for pipe in sorted_pipes)
        parts.append(render_line(f"Bound: {describe_bound(device_row)}. {shares}"))
    if shapes := detail.signatures[:_MAX_SHAPES]:
        parts += [Text(), render_table(_SHAPE_COLUMNS, shapes, width, "Inputs")]
    return Group(*parts, Text(), render_table([_DEVICE_COLUMN, *KERNEL_COLUMNS[2:]], detail.devices, width))
