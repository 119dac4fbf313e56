"""Converts a scrape and the output of `report` to one form: values by metric name and label values."""

import math
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from proftail import api
from proftail.common.errors import UserError
from tests.support.one_shot import run_command

KERNEL_CALLS = "npu_kernel_calls_total"
_IDLE_CAUSE = "npu_device_idle_cause_seconds_total"
_STEP_SECONDS = "npu_step_time_seconds_total"
_BENCHMARK_PREFIXES = ("npu_ttk_", "npu_catlass_", "npu_pypto_")
_RELATIVE_TOLERANCE = 1e-9  # For the order in which floats are summed. Counts must be equal.

# For each table of the report: the fields that are also labels, and the field that each metric must equal.
_TABLES = {
    "kernels": (
        ("kernel", "op_type", "task_type"),
        {KERNEL_CALLS: "calls", "npu_kernel_time_seconds_total": "total_seconds"},
    ),
    "collectives": (
        ("op", "group"),
        {
            "npu_collective_calls_total": "calls",
            "npu_collective_time_seconds_total": "total_seconds",
            "npu_collective_bytes_total": "bytes",
        },
    ),
    "host_calls": (
        ("level", "api"),
        {"npu_host_calls_total": "calls", "npu_host_time_seconds_total": "total_seconds"},
    ),
    "devices": (
        ("device",),
        {
            "npu_device_kernel_calls_total": "kernel_calls",
            "npu_device_kernel_time_seconds_total": "kernel_seconds",
            "npu_device_profiled_seconds_total": "profiled_seconds",
            "npu_device_compute_seconds_total": "compute_seconds",
            "npu_device_communication_seconds_total": "communication_seconds",
            "npu_device_idle_seconds_total": "idle_seconds",
            "npu_device_waiting_seconds_total": "waiting_seconds",
            "npu_steps_total": "steps",
            "proftail_unattributed_tasks_total": "unattributed_calls",
            "proftail_unattributed_seconds_total": "unattributed_seconds",
        },
    ),
}
_LABEL_NAMES = {metric: label_names for label_names, fields in _TABLES.values() for metric in fields}
_LABEL_NAMES |= {_IDLE_CAUSE: ("device", "cause"), _STEP_SECONDS: ("device",)}


def parse_series(exposition, workload):
    """Return the compared series of `workload` in a Prometheus exposition, summed over the other labels."""
    prefixes = (*_LABEL_NAMES, *_BENCHMARK_PREFIXES)
    lines = (line for line in exposition.split("\n") if line.startswith(prefixes) and f'workload="{workload}"' in line)
    series = Counter()
    for family in text_string_to_metric_families("\n".join(lines)):
        if family.name.endswith("_timestamp_seconds"):
            continue  # It is a file's modification time, which a copy changes.
        for sample in family.samples:
            label_names = _LABEL_NAMES.get(sample.name) or sorted(sample.labels)
            series[sample.name, *(sample.labels[name] for name in label_names)] += sample.value
    return series


def compute_report_series(path):
    """Return the series that `serve` must show for `path`, from the JSON document of `report`."""
    series = Counter()
    try:
        document = api.report(path).to_dict()
    except UserError:
        return series  # No kernel is readable.
    for table, (label_names, fields) in _TABLES.items():
        for row in document[table]:
            labels = ["" if row[name] is None else str(row[name]) for name in label_names]
            for metric, field in fields.items():
                series[metric, *labels] += row[field] or 0
    for row in document["devices"]:
        for cause in ("host", "queued", "unknown"):
            series[_IDLE_CAUSE, str(row["device"]), cause] += row[f"idle_{cause}_seconds"] or 0
        if row["steps"]:
            series[_STEP_SECONDS, str(row["device"])] += row["steps"] * row["step_avg_seconds"]
    return series


def compute_benchmark_series(directory, workload):
    """Return the series of benchmark results in `directory`. Only the Prometheus format of `report` names them."""
    return parse_series(
        run_command("report", directory, "--format", "prometheus", "--workload", workload).out, workload
    )


def sum_metric(series, metric):
    return sum(value for (name, *_), value in series.items() if name == metric)


def sum_by_metric(series):
    return Counter({(name,): sum_metric(series, name) for name, *_ in series})


def find_differences(actual, expected):
    """Return the actual and the expected value of each series in which they differ. An absent series is 0."""

    def is_equal(key):
        tolerance = _RELATIVE_TOLERANCE if "_seconds" in key[0] else 0
        return math.isclose(actual[key], expected[key], rel_tol=tolerance)

    return {key: (actual[key], expected[key]) for key in sorted({*actual, *expected}) if not is_equal(key)}
