"""Checks one job's series against `report`, and its completeness against what the generator damaged.

Every series must be equal and every run complete. The exceptions depend on what the generator did, and are those
that docs/reliability.md lists under "Accounts".
"""

from collections import Counter

from tests.daemon.invariant import series
from tests.daemon.invariant.late_arrivals import LONG_WAIT_SECONDS

SETTLE_SECONDS = 5
_STEP_TIME_METRICS = ("npu_step_time_seconds_total",)
_TIME_SPLIT_METRICS = ("npu_device_compute_", "npu_device_communication_", "npu_device_idle_")
_IDLE_METRICS = ("npu_device_idle_", "npu_device_profiled_")
_EXECUTION_METRICS = ("npu_kernel_", "npu_device_kernel_", "npu_collective_calls_", "npu_collective_time_")


def _select_executions(values):
    return Counter({key: value for key, value in values.items() if key[0].startswith(_EXECUTION_METRICS)})


def _select_host_calls(values):
    return Counter({key: value for key, value in values.items() if key[0].startswith("npu_host_")})


def _remove_idle_time(values):
    return Counter({key: value for key, value in values.items() if not key[0].startswith(_IDLE_METRICS)})


def _exclude_late_quantities(differences, late_arrivals, marked_run_count):
    """Return `differences` without the times that `late_arrivals` explain, if every affected run is marked."""
    affected_runs = {
        key: runs_by_device[key[1]]
        for metrics, runs_by_device in (
            (_STEP_TIME_METRICS, late_arrivals.step_marks),
            (_TIME_SPLIT_METRICS, late_arrivals.enclosed_records),
        )
        for key in differences
        if key[0].startswith(metrics) and key[1] in runs_by_device
    }
    if len({*affected_runs.values()}) > marked_run_count:
        return differences
    return {key: values for key, values in differences.items() if key not in affected_runs}


def check_job(directory, job_input, metrics, runs):
    """Return what is wrong with the `metrics` and `runs` that `serve` shows for `directory`, or an empty string."""
    actual = series.parse_series(metrics.text, directory.name)
    if job_input.is_benchmark:
        expected = series.compute_benchmark_series(directory, directory.name)
    else:
        expected = series.compute_report_series(directory)
    calls = series.sum_metric(expected, series.KERNEL_CALLS)
    if (job_input.export or not job_input.is_damaged) and calls != job_input.calls:
        return f"report has {calls} kernel calls, but the generator wrote {job_input.calls}"

    if job_input.is_benchmark and not expected:
        return "report has no benchmark results"

    reasons = Counter(run.account["reason"] or run.account["verdict"] for run in runs)
    del reasons["complete"]
    counting_sources = {run.source for run in runs if run.account["counted"]}
    expected_reasons = Counter(lost_slices=int(job_input.is_damaged))
    is_raw_data_late = job_input.is_damaged or job_input.delivery_seconds >= SETTLE_SECONDS
    if not expected or (job_input.has_lost_names and job_input.export):
        # `report` refuses a run without named kernels, whose host calls and unnamed tasks `serve` may have counted.
        actual, expected = map(_select_executions, (actual, expected))
    elif job_input.export and "msprof" not in counting_sources and is_raw_data_late:
        # The export was counted before the raw data was readable. The raw data adds host calls, if a CSV has none.
        export_path = directory.parent.with_name(job_input.export.name)
        export_path.write_bytes(job_input.export.content)
        raw_host_calls, expected = _select_host_calls(expected), series.compute_report_series(export_path)
        if not _select_host_calls(expected):
            expected.update(raw_host_calls)
    elif job_input.export and len(counting_sources) > 1 and job_input.delivery_seconds >= LONG_WAIT_SECONDS:
        # The export filled in for a stalled copy of the raw data. It supplies executions only.
        actual, expected = map(_select_executions, (actual, expected))
    elif job_input.is_benchmark and reasons["came_late"] and job_input.delivery_seconds >= LONG_WAIT_SECONDS:
        # A PyPTO launch was counted before its names were delivered.
        expected_reasons["came_late"] = 1
        actual, expected = series.sum_by_metric(actual), series.sum_by_metric(expected)
    elif job_input.is_split or (job_input.is_export_moved and job_input.delivery_seconds >= SETTLE_SECONDS):
        # The files, or the two parts of a file, may be read as separate runs, with unknown time between them.
        actual, expected = map(_remove_idle_time, (actual, expected))

    late_arrivals = job_input.late_arrivals
    late_runs = {*late_arrivals.step_marks.values(), *late_arrivals.earlier_records.values()}
    expected_reasons["came_late"] += min(reasons["came_late"], len(late_runs))
    differences = series.find_differences(actual, expected)
    if differences := _exclude_late_quantities(differences, late_arrivals, reasons.total()):
        lines = (f"{key}: serve {values[0]}, report {values[1]}" for key, values in differences.items())
        names = ", ".join(sorted({name for name, *_ in differences}))
        return "\n".join([f"serve differs from report in {names}; incomplete: {dict(reasons)}", *lines])
    if reasons != expected_reasons:
        return f"the incomplete runs are {dict(reasons)}, expected {dict(+expected_reasons)}"
    return ""
