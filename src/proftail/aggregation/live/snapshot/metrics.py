"""The name, help text and labels of every metric that the aggregator publishes."""

from collections.abc import Mapping, Sequence

from proftail.aggregation.core.metric_family import Labels, MetricFamily
from proftail.aggregation.live.histogram import BOUNDS_SECONDS
from proftail.common.metrics import declare_metrics

_DEVICE = ("workload", "device")
_KERNEL = (*_DEVICE, "kernel", "op_type", "task_type")
_VERDICT = (*_KERNEL, "against")
_SIGNATURE = ("workload", "chip", "kernel", "signature")
_COLLECTIVE = (*_DEVICE, "op", "group")

# docs/metrics.md has these texts, in this order: `python -m deploy.generator.reference`.
_HELP_BY_LABELS: dict[Labels, dict[str, str]] = {
    _KERNEL: {
        "npu_kernel_calls_total": "Executions of the kernel.",
        "npu_kernel_time_seconds_total": "Summed duration of the executions.",
        "npu_kernel_latency_avg_seconds": "Mean duration in the window.",
        "npu_kernel_latency_min_seconds": "Shortest duration in the window.",
        "npu_kernel_latency_max_seconds": "Longest duration in the window.",
        "npu_kernel_latency_p50_seconds": "Median duration in the window, within 1%.",
        "npu_kernel_latency_p99_seconds": "99th percentile in the window, within 1%.",
        "npu_kernel_slowdown_ratio": "Time taken over the baseline's, for the same signatures. 1 is normal.",
        "npu_kernel_drift_ratio": "Time taken over the reference's. Only for kernels that are costly or have drifted.",
        "npu_kernel_slow_windows": "Slow windows in a row.",
        "npu_kernel_cube_utilization_ratio": "Share of the duration for which cube cores were "
        "occupied, even if they only waited.",
        "npu_kernel_memory_bound_ratio": "MTE2 time over the larger of MAC and vector time. "
        "Healthy matmuls can exceed 1.",
    },
    (*_KERNEL, "core", "pipe"): {"npu_kernel_pipe_ratio": "Share of the core's cycles in which the pipe was active."},
    (*_KERNEL, "core", "path"): {
        "npu_kernel_bandwidth_bytes_per_second": "Mean bandwidth of one core on a path such as `main_mem_read`."
    },
    (*_KERNEL, "core", "cache"): {
        "npu_kernel_cache_hit_ratio": "Share of requests that hit `icache`, `l2_read` or `l2_write`."
    },
    (*_KERNEL, "direction"): {
        "npu_kernel_tensor_bytes_total": "Size of the `input` and `output` tensors. Needs shapes."
    },
    (*_KERNEL, "role"): {"npu_kernel_role_info": "1 for a `waiting`, `varying` or `expert` kernel."},
    ("workload", "op_type"): {"npu_op_duration_seconds": "Durations of all kernel executions, folded ones included."},
    _SIGNATURE: {"npu_signature_latency_seconds": "Typical duration of one of the workload's 20 costliest signatures."},
    (*_SIGNATURE, "variant"): {
        "npu_signature_time_ratio": "The signature's share of the workload's kernel time. Only "
        "where shapes are known and decide the work."
    },
    (*_VERDICT, "evidence", "recorded_host"): {"npu_verdict_windows": "Slow windows in a row."},
    (*_VERDICT, "changed", "compare"): {
        "npu_verdict_info": "1, with what differs from the last good run, and the command that compares them."
    },
    _VERDICT: {
        "npu_verdict_before_seconds": "A typical call at the earlier pace, or the peers'.",
        "npu_verdict_after_seconds": "A typical call in the window.",
        "npu_verdict_lost_ratio": "Share of profiled time, and so of a step, that is lost.",
    },
    ("workload", "level", "api"): {
        "npu_host_calls_total": "Calls into the runtime. Levels nest: never add them together.",
        "npu_host_time_seconds_total": "Summed duration of the calls, over all threads.",
    },
    _DEVICE: {
        "npu_device_profiled_seconds_total": "Time that the data covers: compute, communication "
        "and idle time together.",
        "npu_device_compute_seconds_total": "Time with a compute task running. Overlapping streams count once.",
        "npu_device_communication_seconds_total": "Time in communication that no compute overlaps.",
        "npu_device_idle_seconds_total": "Time with neither compute nor communication.",
        "npu_device_waiting_seconds_total": "Summed duration of the kernels that wait for peers. It counts as compute.",
        "npu_device_kernel_calls_total": "All kernel executions, even if their series was replaced or expired.",
        "npu_device_kernel_time_seconds_total": "Summed duration of all kernel executions.",
        "npu_device_busy_ratio": "Share of the window's profiled time that was not idle.",
        "npu_device_last_kernel_timestamp_seconds": "Unix time at which the newest kernel ended.",
        "npu_device_frequency_hertz": "Core clock while kernels ran, in the newest raw run that has stopped.",
        "npu_device_slowdown_ratio": "Kernel time over the baseline's.",
        "npu_device_slow_windows": "Slow windows in a row.",
        "npu_device_drift_ratio": "Kernel time over the reference's.",
        "npu_device_baseline_coverage_ratio": "Share of the window's kernel time that has a baseline.",
        "npu_device_straggler_ratio": "Kernel time over the median of the job's other devices on this host.",
        "npu_device_straggler_windows": "Straggling windows in a row.",
        "npu_steps_total": "Steps, marked or inferred.",
        "npu_step_time_seconds_total": "Summed duration of the steps.",
        "proftail_unattributed_tasks_total": "Device tasks that no host record describes. They "
        "count as compute, but not as kernels.",
        "proftail_unattributed_seconds_total": "Summed duration of the unattributed tasks.",
    },
    (*_DEVICE, "cause"): {
        "npu_device_idle_cause_seconds_total": "Idle time before the next task was launched "
        "(`host`), after it (`queued`), or `unknown`."
    },
    _COLLECTIVE: {
        "npu_collective_calls_total": "Communication ops. They do not count as kernels.",
        "npu_collective_time_seconds_total": "Summed duration of the ops, waiting included.",
        "npu_collective_bytes_total": "Payload of the ops, where the source gives it.",
    },
    (*_DEVICE, "group", "name"): {
        "npu_collective_group_info": "1, with the framework's name for the group, such as `tp`."
    },
    (*_DEVICE, "chip", "rank", "cann_version", "driver_version"): {
        "npu_run_info": "1 for the run with the newest kernels."
    },
    (): {
        "proftail_series": "Series published under `npu_*`.",
        "proftail_series_limit": "The series budget.",
        "proftail_folded_calls_total": 'Executions counted under `kernel="__other__"`.',
        "proftail_folded_series": "Recent kernels without a series of their own, up to 1,024 a device.",
        "proftail_replaced_series_total": "Kernels that lost their series to a costlier one.",
        "proftail_shortened_labels_total": "Executions whose name was too long for a label.",
        "proftail_future_timestamps_total": "Executions that ended over a minute in the future.",
    },
}
METRICS = declare_metrics(_HELP_BY_LABELS)
_HISTOGRAM = "npu_op_duration_seconds"
METRICS[_HISTOGRAM] = METRICS[_HISTOGRAM]._replace(kind="histogram", buckets=BOUNDS_SECONDS)


def build_family_with_extra_labels(name: str, rows: Sequence[tuple[Labels, Mapping[str, str], float]]) -> MetricFamily:
    """Return the family `name` from rows of (leading label values, other labels by name, value).

    A named label that the metric does not declare, such as a job's owner, is appended to its label names.
    """
    declared_names = METRICS[name].label_names
    names = (
        *declared_names,
        *sorted({name for _, named_labels, _ in rows for name in named_labels} - set(declared_names)),
    )
    series = [
        (*leading_labels, *(named_labels.get(n, "") for n in names[len(leading_labels) :]))
        for leading_labels, named_labels, _ in rows
    ]
    return build_family(name, series, [value for _, _, value in rows])._replace(label_names=names)


def build_family(name: str, series: Sequence[Labels], values: Sequence[float]) -> MetricFamily:
    return MetricFamily.from_columns(METRICS[name], series, values)
