"""The implementation of `api.report`."""

import re
from dataclasses import replace
from datetime import datetime

from proftail.aggregation.core.names import KernelName
from proftail.aggregation.offline.advice import generate_advice
from proftail.aggregation.offline.kernel_summary import Grouping, ProfileSummary
from proftail.api.cluster import open_cluster_input
from proftail.api.input import Paths, check_step_kernel
from proftail.api.prescan import prescan_input
from proftail.api.sessions import WindowFilter
from proftail.config.settings import Settings
from proftail.exporters.reports.report import Report
from proftail.exporters.reports.result_tables import ResultSet
from proftail.parsers.exports.counters import find_dump_only_groups


def report(
    paths: Paths,
    *,
    by: Grouping = "kernel",
    top: int | None = None,
    filter: str = "",
    step: int | range | None = None,
    step_kernel: str = "",
    jobs: int | None = 1,
    since: datetime | None = None,
    until: datetime | None = None,
    latest: bool = False,
    scheduler: str | None = None,
    settings: Settings | None = None,
) -> Report:
    """Return a summary of the profiler output at or below `paths`, which is one path or several.

    The keyword arguments are the command's flags. Raises `UserError` if no run has readable data. Unless `jobs` is 1,
    the calling script must guard its entry point with `if __name__ == "__main__"`.
    """
    profile, search = open_cluster_input(paths, settings, scheduler), re.compile(filter, re.IGNORECASE).search
    profile.select_windows(WindowFilter(since, until, latest))
    step_kernel = profile.resolve_step_kernel(step_kernel)
    selected_steps = None if step is None else prescan_input(profile, step_kernel, jobs=jobs)[0].select_steps(step)
    summary, results = (
        ProfileSummary(profile.settings.create_name_normalizer(), by, step_kernel, selected_steps),
        ResultSet(),
    )
    read_result = profile.read_runs(summary, results, jobs=jobs)
    is_plausible = not any(run.counts.has_implausible_rows for run in read_result.runs)

    def matches_filter(name: KernelName) -> bool:
        return any(map(search, name))

    kernels, collectives = summary.rank_kernels(top, matches_filter), summary.rank_collectives(top, matches_filter)
    devices, bottlenecks = summary.devices.build_rows(), summary.bottlenecks
    warnings = check_step_kernel(step_kernel, summary.devices.follows_step_kernel)
    if filter:
        results.filter_results(search)
        if not (kernels.group_count or collectives.group_count or results):
            warnings.append(f"no {'kernel' if devices else 'result'} matches --filter {filter}")
    ranks = summary.ranks.analyze_ranks()
    if not is_plausible:
        ranks.findings.clear()
    advice_input = replace(
        bottlenecks.build_advice_input(devices),
        ranks=ranks,
        omitted_collective_ns=summary.graph_gaps.omitted_collective_ns,
    )
    return Report(
        by=by,
        kernels=kernels,
        collectives=collectives,
        devices=devices,
        results=results,
        warnings=warnings + read_result.warnings + ranks.warnings,
        ranks=ranks,
        steps=summary.devices.steps,
        gaps=bottlenecks.list_gaps(),
        host_calls=bottlenecks.host_calls.build_rows(),
        advice=generate_advice(advice_input) if is_plausible else [],
        top=top,
        is_plausible=is_plausible,
        is_filtered=bool(filter),
        dump_only_counter_groups=find_dump_only_groups({column for run in read_result.runs for column in run.columns}),
    )
