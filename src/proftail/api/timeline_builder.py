"""The implementation of `api.timeline`."""

from typing import TextIO

from proftail.aggregation.core.collectives.clocks import compute_clock_shifts
from proftail.aggregation.core.collectives.lookup import WaitLookup
from proftail.api.input import Paths, open_input
from proftail.api.prescan import prescan_input
from proftail.common.errors import UserError
from proftail.config.settings import Settings
from proftail.exporters.reports.trace import TraceWriter
from proftail.parsers.batch import END_OF_TIME
lazy from proftail.exporters.reports.timeline import TimelineWriter  # It imports pyarrow.


def timeline(
    paths: Paths,
    out: TextIO,
    *,
    step: int | range | None = None,
    since: float | None = None,
    until: float | None = None,
    step_kernel: str = "",
    settings: Settings | None = None,
) -> list[str]:
    """Write a Perfetto trace of `paths` to `out`, and return warnings. A `UserError` is raised before any output.

    `since` and `until` are seconds on the trace's time axis, whose origin is the first record.
    """
    profile = open_input(paths, settings)
    prescan, warnings = prescan_input(
        profile, profile.resolve_step_kernel(step_kernel), include_host_calls=True, include_collectives=True
    )
    if prescan.start_ns == END_OF_TIME:
        raise UserError(f"{', '.join(profile.paths)}: its executions have no start times")
    windows = prescan.match_windows()
    shifts_ns = compute_clock_shifts(windows)
    origin_ns = prescan.start_ns
    start_ns, end_ns = origin_ns, END_OF_TIME
    if step is not None:  # The span covers all devices, so that every rank shows the same time.
        bounds_ns = [
            time_ns + shifts_ns.get(path, 0)
            for path, run in prescan.select_steps(step).items()
            for rows in run.values()
            for row in rows
            for time_ns in (row.start_ns, row.end_ns)
        ]
        start_ns, end_ns = min(bounds_ns), max(bounds_ns)
    start_ns = max(start_ns, origin_ns + round((since or 0) * 1e9))
    if until is not None:
        end_ns = min(end_ns, origin_ns + round(until * 1e9))
    trace = TraceWriter(out, origin_ns)
    writer = TimelineWriter(
        trace,
        profile.settings.create_name_normalizer(),
        prescan.steps,
        start_ns,
        end_ns,
        WaitLookup(windows),
        shifts_ns,
    )
    profile.read_runs(writer)
    trace.close()
    return ["no execution lies in the chosen time"] * (not writer.execution_count) + warnings
