"""Recording rules for the fleet dashboard, and for expressions that several alerts share.

A name ending in `:growth` records a counter's increase in one rule interval, so `sum_over_time(NAME[1h])` is the exact
increase in an hour.
"""

from deploy.generator.promql import divide_growths, query_counter_growth, query_last_value
from deploy.generator.settings import MonitoringSettings, parse_duration_seconds

Rule = dict[str, object]

KERNEL_LABELS = "kernel, op_type, task_type"
# A `:usual` median requires this many samples within the last day.
MIN_MEDIAN_SAMPLES = 8
# Below this MAC ratio a kernel is not a cube kernel, and the ratio is not meaningful.
MIN_MAC_RATIO = 0.1
RECENT_RANGE = "5m"

# The newest kernel's timestamp, for each device whose data was fresh on arrival.
LIVE_TIMESTAMP = "device:npu_live:timestamp_seconds"
# Info series with the owner's labels, for each live device and for each workload on a host.
DEVICE_OWNER, HOST_OWNER = "device:npu_owner:info", "host:npu_owner:info"
OWNER_LABELS = "namespace", "job_id", "pod"
MAC_SELECTOR = "npu_kernel_pipe_ratio", 'pipe="mac"'


def build_recording_rule(name: str, expr: str) -> Rule:
    return {"record": name, "expr": expr}


def add_owner_labels(settings: MonitoringSettings, expr: str, owner: str = DEVICE_OWNER) -> str:
    """Return `expr` joined with the owner's labels, by which its alert can be routed."""
    scope = settings.device_labels if owner == DEVICE_OWNER else settings.job_labels
    return f"({expr})\n* on ({scope}) group_left ({', '.join(OWNER_LABELS)}) {owner}"


def query_interval_growth(settings: MonitoringSettings, metric: str, *matchers: str) -> str:
    """Return the expression of a `:growth` rule for `metric`."""
    counter = settings.build_selector(metric, *matchers)
    return query_counter_growth(settings, counter, settings.timing.interval, use_previous_step=True)


def build_device_rules(settings: MonitoringSettings) -> list[Rule]:
    """Return the rules for each device's counter growth, and its ratios over the last `RECENT_RANGE`."""
    counters = {
        "profiled_seconds": "npu_device_profiled_seconds_total",
        "compute_seconds": "npu_device_compute_seconds_total",
        "communication_seconds": "npu_device_communication_seconds_total",
        "idle_seconds": "npu_device_idle_seconds_total",
        "idle_cause_seconds": "npu_device_idle_cause_seconds_total",
        "steps": "npu_steps_total",
        "step_seconds": "npu_step_time_seconds_total",
        "unattributed_seconds": "proftail_unattributed_seconds_total",
    }
    growth_exprs = {name: query_interval_growth(settings, metric) for name, metric in counters.items()}
    for name, matcher in ("ai_cpu", 'task_type="AI_CPU"'), ("folded", 'kernel="__other__"'):
        kernels = query_interval_growth(settings, "npu_kernel_time_seconds_total", matcher)
        growth_exprs[f"{name}_seconds"] = f"sum without ({KERNEL_LABELS}) (\n{kernels}\n)"
    quotients = {
        "compute_share": ("compute_seconds", "profiled_seconds"),
        "communication_share": ("communication_seconds", "profiled_seconds"),
        "idle_share": ("idle_seconds", "profiled_seconds"),
        "seconds_per_step": ("step_seconds", "steps"),
        "ai_cpu_share": ("ai_cpu_seconds", "compute_seconds"),
        "folded_share": ("folded_seconds", "compute_seconds"),
        "unattributed_share": ("unattributed_seconds", "compute_seconds"),
    }
    recent = {
        name: divide_growths(f"device:npu_{numerator}:growth", f"device:npu_{denominator}:growth", RECENT_RANGE)
        for name, (numerator, denominator) in quotients.items()
    }
    recent["idle_cause_share"] = divide_growths(
        "device:npu_idle_cause_seconds:growth", "device:npu_profiled_seconds:growth", RECENT_RANGE
    ).replace(" / ", " / ignoring (cause) group_left () ")
    return [build_recording_rule(f"device:npu_{name}:growth", expr) for name, expr in growth_exprs.items()] + [
        build_recording_rule(f"device:npu_{name}:recent", expr) for name, expr in recent.items()
    ]


def build_fleet_rules(settings: MonitoringSettings) -> list[Rule]:
    """Return the rules that sum over all hosts, so that the fleet dashboard reads no per-kernel series."""
    sums = {
        "kernel:npu_kernel_seconds": ("npu_kernel_time_seconds_total", "kernel"),
        "kernel:npu_kernel_calls": ("npu_kernel_calls_total", "kernel"),
        "op_type:npu_op_duration_seconds_bucket": ("npu_op_duration_seconds_bucket", "op_type, le"),
        "op:npu_collective_bytes": ("npu_collective_bytes_total", "op"),
    }
    return [
        build_recording_rule(
            f"workload_{name}:growth", f"sum by (workload, {labels}) (\n{query_interval_growth(settings, metric)}\n)"
        )
        for name, (metric, labels) in sums.items()
    ]


def _query_owners(scope: str, runs: str) -> str:
    """Return an expression with one series per `scope`, which has only the owner labels that all `runs` agree on."""
    choices = []
    for count in range(len(OWNER_LABELS), 0, -1):
        distinct = f"group by ({scope}, {', '.join(OWNER_LABELS[:count])}) ({runs})"
        choices.append(f"({distinct} and on ({scope}) count by ({scope}) ({distinct}) == 1)")
    return f"\nor on ({scope}) ".join([*choices, f"group by ({scope}) ({LIVE_TIMESTAMP})"])


def build_liveness_rules(settings: MonitoringSettings) -> list[Rule]:
    """Return the rules that record which devices are live, and their owners."""
    timing, device = settings.timing, settings.device_labels
    newest = query_last_value(settings, "npu_device_last_kernel_timestamp_seconds")
    runs = f"({settings.build_selector('npu_run_info')} or on ({device}) {query_last_value(settings, 'npu_run_info')})"
    return [
        build_recording_rule("device:npu_data_age:seconds", f"time() - {newest}"),
        build_recording_rule(
            LIVE_TIMESTAMP,
            f"{newest}\nand min_over_time(device:npu_data_age:seconds[{timing.longest_gap}]) < "
            f"{parse_duration_seconds(timing.fresh)}",
        ),
        build_recording_rule("device:npu_run:live", f"{runs} and on ({device}) {LIVE_TIMESTAMP}"),
        build_recording_rule(DEVICE_OWNER, _query_owners(device, "device:npu_run:live")),
        build_recording_rule(HOST_OWNER, _query_owners(settings.job_labels, DEVICE_OWNER)),
    ]


def query_last_burst(settings: MonitoringSettings, name: str) -> str:
    """Return the expression for a device's `:recent` value of `name` in its last profiling burst."""
    return f"last_over_time(device:npu_{name}:recent[{settings.timing.longest_gap}])"


def query_daily_median(settings: MonitoringSettings, name: str) -> str:
    """Return the expression for the `:usual` median of `name`, which is recorded too rarely for a plain selector."""
    return f"last_over_time({name}:usual[{2 * parse_duration_seconds(settings.timing.usual_interval)}s])"


def build_daily_median_rules(settings: MonitoringSettings) -> list[Rule]:
    """Return the rules for medians over the last day. Sampling first keeps them cheap on a large fleet."""
    values = {
        f"device:npu_{name}": query_last_burst(settings, name)
        for name in ("seconds_per_step", "idle_share", "idle_cause_share", "communication_share")
    }
    values["kernel:npu_mac_ratio"] = f"{query_last_value(settings, *MAC_SELECTOR)} > {MIN_MAC_RATIO}"
    rules = []
    for name, value in values.items():
        rules += [
            build_recording_rule(f"{name}:sample", f"{value} and on ({settings.device_labels}) {LIVE_TIMESTAMP}"),
            build_recording_rule(
                f"{name}:usual",
                f"quantile_over_time(0.5, {name}:sample[1d])\n"
                f"and count_over_time({name}:sample[1d]) >= {MIN_MEDIAN_SAMPLES}",
            ),
        ]
    return rules
