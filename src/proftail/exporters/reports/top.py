"""Renders the main screen of `proftail top` from the responses of the JSON API."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

from proftail.common.escaping import escape_unprintable
from proftail.exporters.http.responses import KernelJson, KernelResponse, StatusResponse
from proftail.exporters.reports import tables
from proftail.exporters.reports.top_columns import (
    ALERT_STYLE,
    KERNEL_COLUMNS,
    ScreenColumn,
    build_device_columns,
    format_number,
    format_time_span,
    render_line,
    render_table,
)

_MAX_FINDINGS = 3
_MIN_ADVICE_HEIGHT = 20  # A screen with fewer lines shows no advice.
_STALE_FINDING_SECONDS = 300
_FILE_NAME_LENGTH = 32

type Json = Mapping[str, Any]


@dataclass
class ScreenData:
    """The daemon's responses for one refresh."""

    status: StatusResponse
    kernels: list[KernelJson]
    rows_by_route: Mapping[str, Sequence[Json]]  # For the routes in `ROW_ROUTES`.
    open_kernel: KernelResponse | None = None


class _ResultRow(NamedTuple):
    """A collective or a benchmark result, in the form that their shared table shows."""

    source: str
    workload: str
    name: str
    seconds: float | None
    result: str
    age_seconds: float | None
    file: str


_RESULT_COLUMNS: tuple[ScreenColumn[_ResultRow], ...] = (
    ScreenColumn("Source", lambda row: render_line(row.source or "-"), is_left_aligned=True),
    ScreenColumn("Name", lambda row: render_line(row.name or "-"), is_left_aligned=True),
    ScreenColumn("Avg us", lambda row: format_number(row.seconds, tables.format_microseconds)),
    ScreenColumn("Result", lambda row: render_line(row.result or "-"), is_left_aligned=True),
    ScreenColumn("Age", lambda row: format_number(row.age_seconds, format_time_span), 70),
    ScreenColumn("File", lambda row: render_line(row.file or "-"), 110, is_left_aligned=True),
)


def render_overview(
    data: ScreenData, width: int, height: int | None, selected_index: int | None = None
) -> RenderableType:
    """Return the main screen: in full if `height` is None, or else cut to that many lines.

    The kernel table scrolls to keep the row at `selected_index` in view.
    """
    status, is_tall = data.status, not height or height >= _MIN_ADVICE_HEIGHT
    header_lines = [_render_title(status), *_render_findings(status), *_render_diagnostics(status)]
    for item in status.advice[: int(is_tall)]:
        advice_text = escape_unprintable(f"{item.title} ({item.share:.0%} of the time). {item.text}")
        header_lines.append(Text.assemble(("Try first: ", "bold blue"), advice_text))
    if notice := status.notice:
        header_lines += [Text(escape_unprintable(notice.title), "bold yellow"), Text(escape_unprintable(notice.text))]
        header_lines += [Text(escape_unprintable(notice.advice))]
    devices, kernels, result_rows = status.devices, data.kernels, list(_build_result_rows(data))
    has_several_workloads = len({device.workload for device in devices} | {row.workload for row in result_rows}) > 1
    workload_columns: list[ScreenColumn[Any]] = (
        [ScreenColumn("Workload", lambda row: render_line(row.workload or "-"), is_left_aligned=True)]
        if has_several_workloads
        else []
    )
    truncation_lines = []
    if height:
        available_lines = (
            height
            - sum(1 if header_line.no_wrap else 1 + len(header_line) // width for header_line in header_lines)
            - 4
        )
        max_devices = max(2, available_lines * 3 // 5)
        if len(devices) > max_devices:
            truncation_lines = [render_line(f"and {len(devices) - max_devices + 1} more devices", "dim")]
            sorted_devices = sorted(devices, key=lambda device: not (device.straggler_windows or device.slow_windows))
            devices = sorted_devices[: max_devices - 1]
        available_lines = max(0, available_lines - len(devices) - len(truncation_lines))
        if kernels:
            result_rows = result_rows[: max(available_lines // 3 - 1, available_lines - len(kernels) - 2, 0)]
            available_lines -= len(result_rows) + 2 * bool(result_rows)
        scroll_offset = max(0, (selected_index or 0) - available_lines + 1)
        kernels, selected_index = (
            kernels[scroll_offset : scroll_offset + available_lines],
            selected_index and selected_index - scroll_offset,
        )
    parts: list[RenderableType] = [*header_lines]
    if devices:
        columns = build_device_columns(status.time, width)
        parts += [Text(), render_table([*workload_columns, *columns], devices, width), *truncation_lines]
    if kernels:
        parts += [Text(), render_table([*workload_columns, *KERNEL_COLUMNS], kernels, width, "Kernel", selected_index)]
    if result_rows:
        parts += [Text(), render_table([*workload_columns, *_RESULT_COLUMNS], result_rows, width, "Name")]
    return Group(*parts)


def _render_title(status: StatusResponse) -> Text:
    """Return the title line: the host, run count, backlog and window length."""
    backlog = sum(run.backlog_bytes for run in status.runs)
    title = render_line("")
    title.append(escape_unprintable(f"proftail on {status.host}"), "bold")
    if status.simulated:
        title.append("  simulated data", "yellow")
    title.append(f"  runs {status.run_count:,}  backlog {backlog / 1e6:,.1f} MB")
    return title.append(f"  window {format_time_span(status.window_seconds)}")


def _render_findings(status: StatusResponse) -> list[Text]:
    """Return a line for each of the first `_MAX_FINDINGS` slowdowns, or a line that states why there is none."""
    lines, past_findings = [], status.past_findings
    for finding in [*status.findings, *past_findings][:_MAX_FINDINGS]:
        age = status.time - (finding.last_kernel_timestamp or status.time)
        text = render_line("").append(f"{finding.ratio:.2f}x ", "dim" if finding in past_findings else ALERT_STYLE)
        if age > _STALE_FINDING_SECONDS:
            text.append(f"{format_time_span(age)} ago: ")
        text.append(escape_unprintable(finding.title), "bold").append(escape_unprintable(f": {finding.text}"))
        if changes := finding.changes:
            changed = ", ".join(f"{change.what} {change.before} to {change.after}" for change in changes)
            text.append(escape_unprintable(f"; {changed}"), "yellow")
        lines.append(text)
    if (omitted_count := status.finding_count + len(past_findings) - len(lines)) > 0:
        lines.append(render_line(f"and {omitted_count} more slowdowns", "red"))
    if lines or not status.devices:
        return lines
    if not (compared_devices := [device for device in status.devices if device.slowdown_ratio]):
        return [render_line("No verdict yet: it needs a baseline from data older than the window.", "dim")]
    if all(device.stale for device in compared_devices):
        return [render_line("Nothing had slowed down when data last came.", "dim")]
    return [render_line("Nothing has slowed down.", "green")]


def _render_diagnostics(status: StatusResponse) -> Iterator[Text]:
    """Yield lines about failing profiling windows and incomplete runs."""
    failed_windows = [window for window in status.windows if window.last_outcome not in (None, "success")]
    for window in failed_windows[:_MAX_FINDINGS]:
        cause = window.last_cause or window.last_outcome
        yield render_line(f"Profiling windows of {window.workload} fail: {cause}", "yellow")
    if run_count := status.incomplete_count:
        yield render_line(f"{tables.format_quantity(run_count, 'run')} not counted in full.", "yellow")


def _build_result_rows(data: ScreenData) -> Iterator[_ResultRow]:
    """Yield a display row for each benchmark result in the API responses, with its age and file name."""
    for source, describe_row in _ROW_DESCRIBERS.items():
        for row in data.rows_by_route.get(source, []):
            age_seconds = data.status.time - timestamp if (timestamp := row.get("timestamp")) else None
            file_name = PurePath(row.get("path") or "").name[-_FILE_NAME_LENGTH:]
            yield _ResultRow(source, row["workload"], *describe_row(row), age_seconds, file_name)


def _describe_totals(name: str, row: Json) -> tuple[str, float | None, str]:
    """Return `name`, the average seconds per call and the time share of a row of totals."""
    share = f"{row['share']:.1%} of the time" if row["share"] else ""
    return name, row["seconds"] / row["calls"] if row["calls"] and row["seconds"] is not None else None, share


def _describe_ttk_case(row: Json) -> tuple[str, float | None, str]:
    """Return the name, the fastest mode's seconds and the status of a TTK case."""
    mode_times = [(mode["seconds"], mode["mode"]) for mode in row["modes"] if mode["seconds"]]
    seconds, mode = min(mode_times, default=(None, ""))
    return f"{row['op']} {row['case']}", seconds, f"{row['status']} {mode}"


def _describe_catlass_problem(row: Json) -> tuple[str, float | None, str]:
    """Return the name of a CATLASS problem, with the seconds and L1 tile shape of its best tiling."""
    best_tiling: Json = next(iter(row["tilings"]), {})
    name = "{operation} {m}x{n}x{k} {a} {b} {c} {extra}".format_map(row)
    return name, best_tiling.get("seconds"), best_tiling.get("l1_tile_shape", "")


_ROW_DESCRIBERS: dict[str, Callable[[Json], tuple[str, float | None, str]]] = {
    "collectives": lambda row: _describe_totals(f"{row['op']} {row['name'] or row['group']}", row),
    "ttk": _describe_ttk_case,
    "catlass": _describe_catlass_problem,
    "pypto": lambda row: _describe_totals(
        f"{row['program']} {row['program_id']} {row['label']} {row['core_type']}", row
    ),
}
ROW_ROUTES = tuple(_ROW_DESCRIBERS)
