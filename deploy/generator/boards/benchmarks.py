"""The dashboard of TTK, CATLASS and PyPTO results."""

from deploy.generator.panels import PanelColumn, build_graph, build_table, build_variable, render_dashboard
from deploy.generator.promql import query_range_growth
from deploy.generator.settings import MonitoringSettings

WORKLOAD_MATCHER = 'workload=~"$workload"'


def build_dashboard(settings: MonitoringSettings) -> str:
    host = settings.host_label

    def query_max_by(labels: str, metric: str, *matchers: str) -> str:
        series = settings.build_selector(metric, WORKLOAD_MATCHER, f'{host}=~"$host"', *matchers)
        return f"max by ({settings.job_labels}, {labels}) ({series})"

    def query_pypto_growth(metric: str) -> str:
        series = settings.build_selector(metric, WORKLOAD_MATCHER, f'{host}=~"$host"')
        return f"sum by (program, program_id, simulated, label, core_type) ({query_range_growth(series)})"

    mode_labels, problem_labels = "op, case, mode", "device, operation, m, n, k, a, b, c, extra"
    tiling_labels = f"{problem_labels}, kind, description"
    panels = [
        build_table(
            "TTK cases",
            "The latest result of each case. FAIL is a failed precision check.",
            [PanelColumn("Cases", "none", query_max_by("status", "npu_ttk_cases"))],
            span=12,
        ),
        build_graph(
            "TTK device time",
            "The ten longest cases, from one result to the next.",
            "s",
            {"{{case}} {{mode}}": f"topk(10, {query_max_by(mode_labels, 'npu_ttk_device_time_seconds')})"},
        ),
        build_table(
            "TTK modes",
            "Each case in eager and graph modes. Filter by case to see whether graph mode pays.",
            [
                PanelColumn("Device time", "s", query_max_by(mode_labels, "npu_ttk_device_time_seconds")),
                PanelColumn("Kernels", "none", query_max_by(mode_labels, "npu_ttk_kernels")),
                PanelColumn("Precision", "percentunit", query_max_by(mode_labels, "npu_ttk_precision_ratio")),
            ],
        ),
        build_table(
            "TTK kernels",
            "The kernels that each case ran.",
            [
                PanelColumn("Time", "s", query_max_by(f"{mode_labels}, kernel", "npu_ttk_kernel_time_seconds")),
                PanelColumn("Calls", "none", query_max_by(f"{mode_labels}, kernel", "npu_ttk_kernel_calls")),
            ],
        ),
        build_table(
            "CATLASS problems",
            "How much tuning gained on each problem, and how many candidates failed.",
            [
                PanelColumn("Best", "s", query_max_by(problem_labels, "npu_catlass_best_duration_seconds")),
                PanelColumn("Median", "s", query_max_by(problem_labels, "npu_catlass_median_duration_seconds")),
                PanelColumn("Tried", "none", query_max_by(problem_labels, "npu_catlass_candidates")),
                PanelColumn("Failed", "none", query_max_by(problem_labels, "npu_catlass_failed_candidates")),
            ],
        ),
        build_table(
            "CATLASS candidates",
            "The best ten tilings of each problem.",
            [
                PanelColumn("Throughput", "flops", query_max_by(tiling_labels, "npu_catlass_flops_per_second")),
                PanelColumn("Duration", "s", query_max_by(tiling_labels, "npu_catlass_duration_seconds")),
            ],
        ),
        build_table(
            "PyPTO labels",
            "Core time by semantic label, over the launches within the time range.",
            [
                PanelColumn("Core time", "s", query_pypto_growth("npu_pypto_time_seconds_total")),
                PanelColumn("Tasks", "short", query_pypto_growth("npu_pypto_tasks_total")),
            ],
            span=12,
        ),
        build_graph(
            "PyPTO core utilisation",
            "The share of the last launch in which cores ran tasks.",
            "percentunit",
            {
                "{{program}} {{program_id}}": query_max_by(
                    "program, program_id, simulated", "npu_pypto_core_utilization_ratio"
                )
            },
        ),
    ]
    name_matcher = '__name__=~"npu_ttk_cases|npu_catlass_candidates|npu_pypto_launches_total"'
    variables = [
        build_variable("workload", settings.build_selector("", name_matcher), "workload", is_multi_value=True),
        build_variable("host", settings.build_selector("", name_matcher, WORKLOAD_MATCHER), host, is_multi_value=True),
    ]
    return render_dashboard("benchmarks", "Benchmarks", "TTK, CATLASS and PyPTO results.", variables, panels)
