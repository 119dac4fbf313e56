"""The dashboard of one host and its devices."""

from deploy.generator.panels import PanelColumn, build_graph, build_link, build_table, build_variable, render_dashboard
from deploy.generator.promql import query_range_growth
from deploy.generator.settings import MonitoringSettings


def build_dashboard(settings: MonitoringSettings) -> str:
    host = settings.host_label
    matchers = f'{host}="$host"', 'workload=~"$workload"', 'device=~"$device"'
    legend = "{{workload}} device {{device}}"

    def select_metric(metric: str) -> str:
        return settings.build_selector(metric, *matchers)

    def query_recent(name: str) -> dict[str, str]:
        return {legend: f"device:npu_{name}:recent{{{', '.join(matchers)}}}"}

    def query_total(labels: str, metric: str) -> str:
        return f"sum by ({labels}) ({query_range_growth(select_metric(metric))})"

    def build_device_column(heading: str, unit: str, expr: str) -> PanelColumn:
        return PanelColumn(heading, unit, f"max by (workload, device) ({expr})")

    def query_max_by_kernel(metric: str) -> str:
        return f"max by ({kernel_labels}) ({select_metric(metric)})"

    kernel_labels = "workload, kernel, op_type, task_type"
    kernel_link = build_link(
        "Open this kernel", "kernel", workload="__data.fields.workload", kernel="__data.fields.kernel", host="host"
    )
    newest = select_metric("npu_device_last_kernel_timestamp_seconds")
    changes = select_metric("npu_verdict_info")
    verdict_labels = f"{kernel_labels}, device, against"
    panels = [
        build_table(
            "Verdicts",
            "Each cause of a slowdown now, and what it is held against. No kernel: a whole device.",
            [
                PanelColumn(heading, unit, f"max by ({verdict_labels}) ({select_metric(f'npu_verdict_{name}')})")
                for heading, unit, name in (
                    ("Of a step lost", "percentunit", "lost_ratio"),
                    ("Before", "s", "before_seconds"),
                    ("After", "s", "after_seconds"),
                    ("Slow windows", "none", "windows"),
                )
            ],
            {"kernel": kernel_link},
            span=12,
        ),
        build_table(
            "What changed",
            "What differs from the last good run, and the command that compares the two.",
            [PanelColumn("Verdicts", "none", f"count by (workload, device, kernel, changed, compare) ({changes})")],
            span=12,
        ),
        build_table(
            "Devices",
            "The latest window of each device. A ratio of 1 is normal; none means no baseline yet.",
            [
                build_device_column("Against its host", "suffix:x", select_metric("npu_device_straggler_ratio")),
                build_device_column("Against its past", "suffix:x", select_metric("npu_device_slowdown_ratio")),
                build_device_column("Drift", "suffix:x", select_metric("npu_device_drift_ratio")),
                build_device_column(
                    "Has a baseline", "percentunit", select_metric("npu_device_baseline_coverage_ratio")
                ),
                build_device_column("Busy", "percentunit", select_metric("npu_device_busy_ratio")),
                build_device_column("Age of data", "s", f"time() - {newest}"),
            ],
        ),
        build_graph(
            "Against the host's other devices",
            "Compute time over their median, for the same kernels and shapes. 1 is normal.",
            "suffix:x",
            {legend: select_metric("npu_device_straggler_ratio")},
        ),
        build_graph(
            "Against its own baseline",
            "Kernel time over what the same kernels and shapes used to take. 1 is normal.",
            "suffix:x",
            {legend: select_metric("npu_device_slowdown_ratio")},
        ),
        build_graph(
            "Drift",
            "Kernel time over the reference, which does not adapt and so shows creep. 1 is normal.",
            "suffix:x",
            {legend: select_metric("npu_device_drift_ratio")},
        ),
        build_graph(
            "Core clock",
            "While kernels ran, in the newest raw run that has stopped.",
            "hertz",
            {legend: select_metric("npu_device_frequency_hertz")},
        ),
        build_graph("Compute", "The share of profiled time.", "percentunit", query_recent("compute_share")),
        build_graph(
            "Exposed communication",
            "The share of profiled time with no compute beside it. A straggler has the least.",
            "percentunit",
            query_recent("communication_share"),
        ),
        build_graph(
            "Idle",
            "The share of profiled time with no task. It rises when the host is the bottleneck.",
            "percentunit",
            query_recent("idle_share"),
        ),
        build_graph(
            "Idle by cause",
            "Host: the next task was not launched yet. Queued: it was. Unknown: no launch time.",
            "percentunit",
            {f"{legend} {{{{cause}}}}": query_recent("idle_cause_share")[legend]},
        ),
        build_graph("Step time", "Of marked or inferred steps.", "s", query_recent("seconds_per_step")),
        build_table(
            "Host calls",
            "Calls into the runtime within the time range. Levels nest, so they do not add up.",
            [
                PanelColumn(heading, unit, f"sum by (workload, level, api) ({query_range_growth(calls)})")
                for heading, unit, calls in (
                    ("Time", "s", settings.build_selector("npu_host_time_seconds_total", *matchers[:2])),
                    ("Calls", "short", settings.build_selector("npu_host_calls_total", *matchers[:2])),
                )
            ],
            span=12,
        ),
        build_table(
            "Kernels",
            "Time and calls within the time range; ratios and p99 of the worst device, now.",
            [
                PanelColumn("Time", "s", query_total(kernel_labels, "npu_kernel_time_seconds_total")),
                PanelColumn("Calls", "short", query_total(kernel_labels, "npu_kernel_calls_total")),
                PanelColumn("Slowdown", "suffix:x", query_max_by_kernel("npu_kernel_slowdown_ratio")),
                PanelColumn("Drift", "suffix:x", query_max_by_kernel("npu_kernel_drift_ratio")),
                PanelColumn("p99", "s", query_max_by_kernel("npu_kernel_latency_p99_seconds")),
            ],
            {"kernel": kernel_link},
        ),
        build_table(
            "Collectives",
            "Within the time range. Most of their time is waiting for the slowest rank.",
            [
                PanelColumn(heading, unit, query_total("workload, device, op", f"npu_collective_{quantity}_total"))
                for heading, unit, quantity in (
                    ("Time", "s", "time_seconds"),
                    ("Calls", "short", "calls"),
                    ("Moved", "bytes", "bytes"),
                )
            ],
        ),
        build_table(
            "Runs",
            "Each device's current run, with its chip, versions and owner.",
            [PanelColumn("Current", "bool", f"max without (job, {host}) ({select_metric('npu_run_info')})")],
        ),
    ]
    devices = "npu_device_profiled_seconds_total"
    variables = [
        build_variable("host", settings.build_selector(devices), host),
        build_variable("workload", settings.build_selector(devices, matchers[0]), "workload", is_multi_value=True),
        build_variable("device", settings.build_selector(devices, *matchers[:2]), "device", is_multi_value=True),
    ]
    return render_dashboard("host", "Host and device", "Where one host's time goes.", variables, panels)
