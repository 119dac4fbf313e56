"""The fleet overview. It reads only recorded and per-device series, so it scales."""

from deploy.generator.panels import (
    PanelColumn,
    build_graph,
    build_heat_map,
    build_link,
    build_stat_panel,
    build_table,
    build_variable,
    render_dashboard,
)
from deploy.generator.recording import LIVE_TIMESTAMP
from deploy.generator.settings import MonitoringSettings

WORKLOAD_MATCHER = 'workload=~"$workload"'


def build_dashboard(settings: MonitoringSettings) -> str:
    host, job, device = settings.host_label, settings.job_labels, settings.device_labels

    def select_metric(metric: str) -> str:
        return settings.build_selector(metric, WORKLOAD_MATCHER)

    def query_growth(name: str, labels: str, time_range: str = "$__interval") -> str:
        return f"sum by ({labels}) (sum_over_time({name}:growth{{{WORKLOAD_MATCHER}}}[{time_range}]))"

    def query_growth_ratio(numerator: str, denominator: str, labels: str) -> str:
        return f"{query_growth(numerator, labels)} / ({query_growth(denominator, labels)} > 0)"

    host_link = build_link("Open this host", "host", host=f"__data.fields.{host}", workload="__data.fields.workload")
    kernel_link = build_link(
        "Open this kernel", "kernel", workload="__data.fields.workload", kernel="__data.fields.kernel"
    )
    live = f"{LIVE_TIMESTAMP}{{{WORKLOAD_MATCHER}}}"
    firing = f'ALERTS{{alertstate="firing", alertname=~"Npu.*", {WORKLOAD_MATCHER}}}'
    kernel_labels = "workload, kernel"
    kernel_time = query_growth("workload_kernel:npu_kernel_seconds", kernel_labels, "$__range")
    kernel_calls = query_growth("workload_kernel:npu_kernel_calls", kernel_labels, "$__range")
    top_kernels = f"topk(30, {kernel_time} > 0)"
    lost_ratio = select_metric("npu_verdict_lost_ratio")
    idle = query_growth("device:npu_idle_cause_seconds", "workload, cause")
    profiled = query_growth("device:npu_profiled_seconds", "workload")
    panels = [
        build_stat_panel("Hosts up", "Daemons that answer.", "none", f"sum({settings.build_selector('up')})"),
        build_stat_panel("Live devices", "Devices that send fresh data.", "none", f"count({live})"),
        build_stat_panel(
            "Worst slowdown",
            "The live device that is furthest above its own baseline. 1 is normal.",
            "suffix:x",
            f"max({select_metric('npu_device_slowdown_ratio')} and {live})",
        ),
        build_stat_panel("Firing alerts", "Alerts on these workloads.", "none", f"count({firing}) or vector(0)"),
        build_table(
            "Slowest hosts",
            "Latency over the fleet's median for the same kernels and shapes. Needs three hosts.",
            [
                PanelColumn(
                    "Against the fleet",
                    "suffix:x",
                    f"topk(20, max by ({job}) (host:npu_fleet_latency:ratio{{{WORKLOAD_MATCHER}}}))",
                )
            ],
            {host: host_link},
            span=12,
        ),
        build_table(
            "Slowest devices",
            "Compute time over the median of the host's other devices in the same job.",
            [
                PanelColumn(
                    "Against its host",
                    "suffix:x",
                    f"topk(20, max by ({device}) ({select_metric('npu_device_straggler_ratio')} and {live}))",
                )
            ],
            {host: host_link},
            span=12,
        ),
        build_table(
            "Verdicts",
            "The causes of slowdown that cost most. No kernel means a whole device.",
            [
                PanelColumn(
                    "Of a step lost", "percentunit", f"topk(20, max by ({device}, kernel, against) ({lost_ratio}))"
                )
            ],
            {host: host_link},
            span=12,
        ),
        build_table(
            "Drifted devices",
            "Kernel time over the reference, which does not adapt. 1 is normal.",
            [
                PanelColumn(
                    "Drift",
                    "suffix:x",
                    f"topk(20, max by ({device}) ({select_metric('npu_device_drift_ratio')} and {live}))",
                )
            ],
            {host: host_link},
            span=12,
        ),
        build_table(
            "Alerts",
            "What is firing now, and on how many devices of each host.",
            [PanelColumn("Devices", "none", f"count by (alertname, severity, {job}, kernel) ({firing})")],
            {host: host_link},
        ),
        build_graph(
            "Where device time goes",
            "Shares of profiled time. Idle rises when the host cannot launch fast enough;"
            " communication counts only where no compute overlaps it.",
            "percentunit",
            {
                f"{{{{workload}}}} {numerator}": query_growth_ratio(
                    f"device:npu_{numerator}_seconds", "device:npu_profiled_seconds", "workload"
                )
                for numerator in ("compute", "communication", "idle")
            },
        ),
        build_graph(
            "Why devices idle",
            "Shares of profiled time in which the next task was not launched yet (host), or was.",
            "percentunit",
            {"{{workload}} {{cause}}": f"{idle} / on (workload) group_left () ({profiled} > 0)"},
        ),
        build_graph(
            "Step time",
            "The mean over all devices, of marked or inferred steps.",
            "s",
            {"{{workload}}": query_growth_ratio("device:npu_step_seconds", "device:npu_steps", "workload")},
        ),
        build_table(
            "Costliest kernels",
            "Device time over all hosts within the time range.",
            [
                PanelColumn("Time", "s", top_kernels),
                PanelColumn("Calls", "short", f"{kernel_calls} and {top_kernels}"),
                PanelColumn("Mean", "s", f"{top_kernels} / {kernel_calls}"),
            ],
            {"kernel": kernel_link},
            span=12,
        ),
        build_heat_map(
            "Kernel durations",
            "Executions on all hosts, by how long they took.",
            query_growth("workload_op_type:npu_op_duration_seconds_bucket", "le"),
        ),
        build_graph(
            "Collective traffic",
            "Bytes that a device moves for each second in which it is profiled.",
            "Bps",
            {
                "{{workload}}": query_growth_ratio(
                    "workload_op:npu_collective_bytes", "device:npu_profiled_seconds", "workload"
                )
            },
        ),
    ]
    series = settings.build_selector("npu_device_profiled_seconds_total")
    workload = build_variable("workload", series, "workload", is_multi_value=True)
    return render_dashboard("fleet", "Fleet", "Which host, device or kernel is slow.", [workload], panels)
