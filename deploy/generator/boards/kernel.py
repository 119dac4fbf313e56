"""The dashboard of one kernel."""

from deploy.generator.panels import (
    Panel,
    PanelColumn,
    build_graph,
    build_link,
    build_table,
    build_variable,
    render_dashboard,
)
from deploy.generator.promql import query_counter_growth
from deploy.generator.settings import MonitoringSettings

DEVICE_AGGREGATIONS = {"max": "max", "p99": "max", "avg": "avg", "p50": "avg", "min": "min"}


def build_dashboard(settings: MonitoringSettings) -> str:
    host = settings.host_label
    workload, kernel = 'workload="$workload"', 'kernel="$kernel"'
    hosts, devices = f'{host}=~"$host"', 'device=~"$device"'

    def select_metric(metric: str) -> str:
        return settings.build_selector(metric, workload, kernel, hosts, devices)

    def query_growth(metric: str, labels: str = "") -> str:
        return f"sum by ({labels}) ({query_counter_growth(settings, select_metric(metric), '$__interval')})"

    def build_mean_graph(title: str, description: str, unit: str, metric: str, *labels: str) -> Panel:
        legend = " ".join(f"{{{{{label}}}}}" for label in labels) or title
        expr = f"avg by ({', '.join(labels)}) ({select_metric(metric)})"
        return build_graph(title, description, unit, {legend: expr})

    def query_top_devices(metric: str) -> str:
        return f"topk(16, max by ({settings.device_labels}) ({select_metric(metric)}))"

    signatures = settings.build_selector("npu_signature_latency_seconds", workload, kernel, hosts)
    time = query_growth("npu_kernel_time_seconds_total")
    slowdown = query_top_devices("npu_kernel_slowdown_ratio")
    device = f"{{{{{host}}}}} device {{{{device}}}}"
    host_link = build_link("Open this host", "host", host=f"__data.fields.{host}", workload="workload")
    panels = [
        build_graph(
            "Latency",
            "Over the daemon's window, all shapes together; p99 and max are the worst device's.",
            "s",
            {
                name: f"{aggregation}({select_metric(f'npu_kernel_latency_{name}_seconds')})"
                for name, aggregation in DEVICE_AGGREGATIONS.items()
            },
        ),
        build_graph(
            "Slowdown",
            "Time over the baseline for the same shapes, so a change of batch size leaves it at 1.",
            "suffix:x",
            {device: slowdown},
        ),
        build_graph(
            "Drift",
            "Time over the reference, which does not adapt. For costly or drifted kernels.",
            "suffix:x",
            {device: query_top_devices("npu_kernel_drift_ratio")},
        ),
        build_graph(
            "Calls",
            "Executions that arrived in each step of the graph.",
            "short",
            {"calls": query_growth("npu_kernel_calls_total")},
        ),
        build_graph(
            "Latency by signature",
            "One line for each combination of shapes, types and blocks among the workload's"
            " costliest. The daemon's own page shows the shapes.",
            "s",
            {"{{signature}}": f"avg by (signature) ({signatures})"},
        ),
        build_mean_graph(
            "Pipes",
            "The share of cycles in which each pipe was busy. The highest bounds the kernel.",
            "percentunit",
            "npu_kernel_pipe_ratio",
            "core",
            "pipe",
        ),
        build_mean_graph(
            "Cube utilization",
            "How long cube cores were occupied, not how hard they worked: see the MAC pipe.",
            "percentunit",
            "npu_kernel_cube_utilization_ratio",
        ),
        build_mean_graph(
            "Memory bound",
            "MTE2 over the larger of MAC and vector. Healthy matmuls exceed 1.",
            "suffix:x",
            "npu_kernel_memory_bound_ratio",
        ),
        build_graph(
            "Tensor throughput",
            "Tensor bytes over the kernel's time. Needs shapes (profiler level 1).",
            "Bps",
            {
                "{{direction}}": f"{query_growth('npu_kernel_tensor_bytes_total', 'direction')}"
                f" / on () group_left () ({time} > 0)"
            },
        ),
        build_mean_graph(
            "Bandwidth",
            "Needs one of the profiler's memory counter groups.",
            "Bps",
            "npu_kernel_bandwidth_bytes_per_second",
            "core",
            "path",
        ),
        build_mean_graph(
            "Cache hits",
            "Needs the profiler's L2Cache counter group.",
            "percentunit",
            "npu_kernel_cache_hit_ratio",
            "core",
            "cache",
        ),
        build_table(
            "Slowest devices",
            "Where this kernel is furthest above its baseline now.",
            [PanelColumn("Slowdown", "suffix:x", slowdown)],
            {host: host_link},
            span=12,
        ),
    ]
    calls = "npu_kernel_calls_total"
    variables = [
        build_variable("workload", settings.build_selector("npu_device_profiled_seconds_total"), "workload"),
        build_variable("kernel", f"workload_kernel:npu_kernel_calls:growth{{{workload}}}", "kernel"),
        build_variable("host", settings.build_selector(calls, workload, kernel), host, is_multi_value=True),
        build_variable(
            "device", settings.build_selector(calls, workload, kernel, hosts), "device", is_multi_value=True
        ),
    ]
    return render_dashboard("kernel", "Kernel", "One kernel in depth.", variables, panels)
