"""The table columns and cell renderers of `proftail top`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from proftail.common.escaping import escape_unprintable
from proftail.exporters.http.responses import DeviceJson, KernelJson
from proftail.exporters.reports import tables

ALERT_STYLE = "bold red"
_SPARKLINE_CHARACTERS = "▁▂▃▄▅▆▇█"
_TREND_SLOTS = 12
_BREAKDOWN_STYLES = (("█", "blue"), ("▒", "yellow"), ("h", "magenta"), ("q", "cyan"), ("·", "dim"))


class ScreenColumn[Row](NamedTuple):
    """A table column of `top`, with the function that renders its cell for a row."""

    header: str
    render_cell: Callable[[Row], Text]
    min_screen_width: int = 0  # The column is hidden on a narrower screen.
    is_left_aligned: bool = False


def render_line(text: str, style: str = "") -> Text:
    """Return `text` as one escaped line that is truncated with an ellipsis."""
    return Text(escape_unprintable(text), style, no_wrap=True, overflow="ellipsis")


def render_table[Row](
    columns: Sequence[ScreenColumn[Row]],
    rows: Sequence[Row],
    width: int,
    expanding_header: str = "",
    selected_index: int | None = None,
) -> Table:
    """Return a table of the `columns` that fit a screen of `width`, with the row at `selected_index` highlighted.

    The column with `expanding_header` takes the remaining width.
    """
    visible_columns = [column for column in columns if width >= column.min_screen_width]
    grid = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="bold", expand=bool(expanding_header))
    for column in visible_columns:
        grid.add_column(
            column.header,
            justify="left" if column.is_left_aligned else "right",
            no_wrap=True,
            ratio=1 if column.header == expanding_header else None,
            max_width=16 if column.header == "Workload" else None,
        )
    for index, row in enumerate(rows):
        grid.add_row(
            *(column.render_cell(row) for column in visible_columns), style="reverse" * (index == selected_index)
        )
    return grid


def format_number(value: float | None, formatter: Callable[[float], str], is_alert: bool | None = None) -> Text:
    """Return the cell for `value`, or "-" for None. Unless `is_alert` is None, a column is reserved for its "!"."""
    marker = "" if is_alert is None else "!" if is_alert else " "
    return Text("-" if value is None else formatter(value) + marker, ALERT_STYLE if is_alert else "")


def format_time_span(seconds: float) -> str:
    """Format `seconds` as a rounded number of days, hours, minutes or seconds."""
    for unit_seconds, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _render_breakdown_bar(device: DeviceJson, bar_width: int) -> Text:
    """Return a bar of compute, communication and idle time, with idle time split by cause: host, queued or unknown."""
    parts = [device.compute_seconds, device.communication_seconds, device.idle_seconds]
    causes = [device.idle_cause_seconds.get(cause, 0) for cause in ("host", "queued")]
    bar, cumulative_share, total_seconds = Text(), 0.0, sum(parts)
    if not total_seconds:
        return bar
    for seconds, (character, style) in zip(
        (*parts[:2], *causes, parts[2] - sum(causes)), _BREAKDOWN_STYLES, strict=True
    ):
        cumulative_share += seconds / total_seconds
        bar.append(character * (round(cumulative_share * bar_width) - len(bar)), style)
    return bar.append("".join(f" {seconds / total_seconds:4.0%}" for seconds in parts))


def render_sparkline(values: Sequence[float | None], is_slow: object) -> Text:
    """Return a sparkline of `values`. As on the web page, its scale spans at least half the maximum, to flatten
    noise.
    """
    valid_values = [value for value in values if value is not None] or [0]
    scale = max(max(valid_values) - min(valid_values), max(valid_values) / 2) or 1
    characters = (
        " " if value is None else _SPARKLINE_CHARACTERS[round((value - min(valid_values)) / scale * 7)]
        for value in values
    )
    return Text("".join(characters), "red" if is_slow else "blue")


def describe_bound(kernel: KernelJson) -> str:
    unit = kernel.bound or "-"
    return {"near": f"near {unit}", "far": "no unit"}.get(kernel.bound_level or "", unit)


def _render_step_time(device: DeviceJson) -> Text:
    steps = device.steps
    return Text(tables.format_milliseconds(device.step_seconds / steps) if steps else "-")


def build_device_columns(now: float, width: int) -> list[ScreenColumn[DeviceJson]]:
    """Return the device table's columns for a screen of `width` characters. Ages are relative to the Unix time
    `now`.
    """
    bar_width = 30 if width >= 130 else 12
    return [
        ScreenColumn("Device", lambda row: render_line(row.device or "-"), is_left_aligned=True),
        ScreenColumn("Chip", lambda device: render_line(device.run.get("chip", "-")), 100, is_left_aligned=True),
        ScreenColumn(
            "Compute, comm, idle (h: host)",
            lambda device: _render_breakdown_bar(device, bar_width),
            is_left_aligned=True,
        ),
        ScreenColumn("Step ms", _render_step_time, 110),
        ScreenColumn(
            "vs base", lambda row: format_number(row.slowdown_ratio, tables.format_ratio, bool(row.slow_windows))
        ),
        ScreenColumn(
            "Drift", lambda row: format_number(row.drift_ratio, tables.format_ratio, bool(row.drift_windows)), 80
        ),
        ScreenColumn(
            "vs peers", lambda row: format_number(row.straggler_ratio, tables.format_ratio, bool(row.straggler_windows))
        ),
        ScreenColumn(
            "Seen",
            lambda row: format_number(
                row.last_kernel_timestamp, lambda timestamp: f"{format_time_span(now - timestamp)} ago"
            ),
            70,
        ),
    ]


KERNEL_COLUMNS: tuple[ScreenColumn[KernelJson], ...] = (
    ScreenColumn("Kernel", lambda row: render_line(row.kernel or "-"), is_left_aligned=True),
    ScreenColumn("Share", lambda row: format_number(row.share, tables.format_percent)),
    ScreenColumn("Calls", lambda row: format_number(row.calls, tables.format_count), 100),
    ScreenColumn("Avg us", lambda row: format_number(row.avg_seconds, tables.format_microseconds)),
    ScreenColumn("p99 us", lambda row: format_number(row.p99_seconds, tables.format_microseconds), 70),
    ScreenColumn("vs base", lambda row: format_number(row.slowdown_ratio, tables.format_ratio, bool(row.slow_devices))),
    ScreenColumn(
        "Drift", lambda row: format_number(row.drift_ratio, tables.format_ratio, bool(row.drifted_devices)), 90
    ),
    ScreenColumn(
        "Trend", lambda kernel: render_sparkline(kernel.trend[-_TREND_SLOTS:], kernel.slow_devices), 100, True
    ),
    ScreenColumn("Bound", lambda kernel: render_line(describe_bound(kernel)), 115, is_left_aligned=True),
)
