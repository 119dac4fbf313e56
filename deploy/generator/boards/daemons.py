"""The dashboard of the daemons' own health."""

from deploy.generator.panels import (
    PanelColumn,
    build_graph,
    build_link,
    build_stat_panel,
    build_table,
    build_variable,
    render_dashboard,
)
from deploy.generator.promql import query_range_growth
from deploy.generator.settings import MonitoringSettings


def build_dashboard(settings: MonitoringSettings) -> str:
    host = settings.host_label

    def select_metric(metric: str, *matchers: str) -> str:
        return settings.build_selector(metric, f'{host}=~"$host"', *matchers)

    def query_rate_by(metric: str, label: str) -> dict[str, str]:
        return {f"{{{{{label}}}}}": f"sum by ({label}) (rate({select_metric(metric)}[$__rate_interval]))"}

    def query_top_hosts(expr: str) -> dict[str, str]:
        return {f"{{{{{host}}}}}": f"topk(10, {expr})"}

    def build_host_column(heading: str, unit: str, expr: str) -> PanelColumn:
        return PanelColumn(heading, unit, f"min by ({host}) ({expr})")

    def query_failure_count(metric: str) -> str:
        return f"sum({query_range_growth(select_metric(metric))}) or vector(0)"

    def build_window_column(heading: str, unit: str, metric: str, *matchers: str) -> PanelColumn:
        growth_expr = query_range_growth(select_metric(metric, *matchers))
        return PanelColumn(heading, unit, f"sum by ({host}, workload) ({growth_expr})")

    succeeded = select_metric("npu_window_last_success_timestamp_seconds")
    failed = select_metric("npu_windows_total", 'outcome!="success"')
    in_range = "within the time range, on all selected hosts."
    panels = [
        build_stat_panel("Down", "Daemons that cannot be scraped.", "none", f"sum(1 - {select_metric('up')})"),
        build_stat_panel("Errors", f"Errors {in_range}", "short", query_failure_count("proftail_errors_total")),
        build_stat_panel(
            "Lost slices",
            f"Files that vanished before they were read, {in_range}",
            "short",
            query_failure_count("proftail_lost_slices_total"),
        ),
        build_stat_panel(
            "Failed checkpoints",
            f"Attempts to save state that failed {in_range}",
            "short",
            query_failure_count("proftail_checkpoint_failures_total"),
        ),
        build_table(
            "Hosts",
            "One row for each daemon. Checkpoint age is how long a change has waited to be saved.",
            [
                build_host_column("Backlog", "bytes", select_metric("proftail_backlog_bytes")),
                build_host_column("Up", "bool", select_metric("up")),
                build_host_column("Folders readable", "bool", select_metric("proftail_root_up")),
                build_host_column("Free space", "bytes", select_metric("proftail_root_free_bytes")),
                build_host_column("Memory", "bytes", select_metric("process_resident_memory_bytes")),
                build_host_column("Series", "none", select_metric("proftail_series")),
                build_host_column("Series limit", "none", select_metric("proftail_series_limit")),
                build_host_column("Checkpoint age", "s", select_metric("proftail_checkpoint_age_seconds")),
                build_host_column("Scrape time", "s", select_metric("scrape_duration_seconds")),
            ],
            {host: build_link("Open this host", "host", host=f"__data.fields.{host}")},
        ),
        build_table(
            "Profiling windows",
            "Of `proftail window`. All but the first column cover the time range.",
            [
                PanelColumn("Since a success", "s", f"time() - max by ({host}, workload) ({succeeded})"),
                build_window_column("Succeeded", "none", "npu_windows_total", 'outcome="success"'),
                build_window_column("Failed", "none", "npu_windows_total", 'outcome!="success"'),
                build_window_column("Open", "s", "npu_window_open_seconds_total"),
                build_window_column("Job stalled", "s", "npu_window_stall_seconds_total"),
                build_window_column("Written", "bytes", "npu_window_written_bytes_total"),
            ],
        ),
        build_graph(
            "Windows that failed",
            "By outcome, since the tally began. The daemon's page gives the last cause.",
            "none",
            {"{{outcome}}": f"sum by (outcome) ({failed})"},
        ),
        build_graph(
            "Run accounts",
            "Runs by whether all of each was counted. The daemon's page says why not.",
            "none",
            {"{{verdict}}": f"sum by (verdict) ({select_metric('proftail_run_accounts')})"},
        ),
        build_graph("Bytes read", "By kind of source.", "Bps", query_rate_by("proftail_read_bytes_total", "source")),
        build_graph(
            "Backlog",
            "Bytes on disk that are not read yet, on the ten hosts with the most.",
            "bytes",
            query_top_hosts(select_metric("proftail_backlog_bytes")),
        ),
        build_graph(
            "Profiler output",
            "Bytes under the watched folders, on the ten hosts with the most.",
            "bytes",
            query_top_hosts(f"sum by ({host}) ({select_metric('proftail_root_bytes')})"),
        ),
        build_graph(
            "Pending joins",
            "Records that wait for their counterpart from the host or the device.",
            "short",
            query_top_hosts(select_metric("proftail_pending_joins")),
        ),
        build_graph(
            "Runs",
            "Runs that the daemons know, by state.",
            "none",
            {"{{state}}": f"sum by (state) ({select_metric('proftail_runs')})"},
        ),
        build_graph(
            "Errors", "By reason. The log names the file.", "cps", query_rate_by("proftail_errors_total", "reason")
        ),
        build_graph(
            "Dropped records",
            "By reason. docs/reliability.md explains each.",
            "cps",
            query_rate_by("proftail_dropped_records_total", "reason"),
        ),
        build_graph(
            "Folded series",
            "Kernels that count under __other__ because of the series limit.",
            "none",
            query_top_hosts(select_metric("proftail_folded_series")),
        ),
        build_graph(
            "Versions",
            "Daemons by release, to follow an upgrade.",
            "none",
            {"{{version}}": f"count by (version) ({select_metric('proftail_build_info')})"},
        ),
    ]
    hosts = build_variable("host", settings.build_selector("up"), host, is_multi_value=True)
    return render_dashboard("daemons", "Daemon health", "Whether the numbers are complete.", [hosts], panels)
