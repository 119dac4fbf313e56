"""Rules that compare each host with the fleet, for the same signatures, chip and namespace."""

from deploy.generator.alerts import (
    KERNEL_TEMPLATE,
    RATIO_TEMPLATE,
    WORKLOAD_TEMPLATE,
    build_alert,
    build_lookup_template,
    format_host,
    require_two_windows,
)
from deploy.generator.promql import query_last_value
from deploy.generator.recording import HOST_OWNER, Rule, add_owner_labels, build_recording_rule
from deploy.generator.settings import MonitoringSettings
from deploy.generator.verdicts import SLOW_HOST, query_stragglers

# The median of fewer hosts cannot identify the outlier.
MIN_PEERS = 3
# The share of a host's kernel time that must have peers.
MIN_COVERAGE = 0.2

_LATENCY, _MEDIAN = "signature:npu_latency_seconds:live", "signature:npu_latency_seconds:median"
# A kernel's share of the host's time, and what that share would be at the fleet's median latency.
_ACTUAL_SHARE, _EXPECTED_SHARE = "kernel:npu_fleet_time:share", "kernel:npu_fleet_time:needed"
_HOST_RATIO = "host:npu_fleet_latency:ratio"


def build_fleet_ratio_rules(settings: MonitoringSettings) -> list[Rule]:
    """Return the rules that record each host's latency relative to the fleet's median."""
    job, signature = settings.job_labels, f"{settings.job_labels}, chip, kernel, signature"
    peer_labels = "namespace, workload, chip, variant, kernel, signature"
    share = query_last_value(settings, "npu_signature_time_ratio")
    latency = f"max by ({signature}) ({query_last_value(settings, 'npu_signature_latency_seconds')} > 0)"
    compared = f"{_LATENCY} and on ({peer_labels}) {_MEDIAN}"
    latency_ratios = f"({_MEDIAN} / on ({peer_labels}) group_right () {_LATENCY})"
    vector_matching = "ignoring (namespace)"

    def sum_by_kernel(expr: str) -> str:
        return f"sum without (chip, variant, signature) (\n{expr})"

    return [
        build_recording_rule(
            _LATENCY,
            f"({share} * 0 + on ({signature}) group_left () {latency})\n"
            f"* on ({job}) group_left (namespace) {HOST_OWNER}",
        ),
        build_recording_rule(
            _MEDIAN,
            f"quantile by ({peer_labels}) (0.5, {_LATENCY})\nand count by ({peer_labels}) ({_LATENCY}) >= {MIN_PEERS}",
        ),
        build_recording_rule(_ACTUAL_SHARE, sum_by_kernel(f"{share} and {vector_matching} ({compared})")),
        build_recording_rule(_EXPECTED_SHARE, sum_by_kernel(f"{share} * {vector_matching} {latency_ratios}")),
        build_recording_rule(
            _HOST_RATIO,
            f"(sum without (kernel) ({_ACTUAL_SHARE}) >= {MIN_COVERAGE}) / sum without (kernel) ({_EXPECTED_SHARE})",
        ),
    ]


def _format_description(settings: MonitoringSettings, *labels: str) -> str:
    """Return a description template with the kernel that adds most time, and the host's CANN and driver versions."""
    scope = (*settings.job_labels.split(", "), *labels)
    kernel_text = build_lookup_template(
        settings,
        f"{_ACTUAL_SHARE}{{}} - {_EXPECTED_SHARE}",
        '{{ . | label "kernel" }} loses {{ . | value | humanizePercentage }} of the kernel time.',
        scope=scope,
    )
    versions = build_lookup_template(
        settings,
        "npu_run_info",
        ' The host has CANN {{ or (. | label "cann_version") "unknown" }}'
        ' and driver {{ or (. | label "driver_version") "unknown" }}.',
        scope=scope[:2],
    )
    return kernel_text + versions


def build_host_alerts(settings: MonitoringSettings) -> list[Rule]:
    """Return the critical alerts for a host, or a kernel on one host, that is slower than the fleet."""
    thresholds, job = settings.thresholds, settings.job_labels
    host_text = f"{format_host(settings)} ({WORKLOAD_TEMPLATE})"
    comparison_text = f"takes {RATIO_TEMPLATE} as long as the fleet's median for the same"
    host_since, slow_host = require_two_windows(settings, SLOW_HOST, f"{_HOST_RATIO} > {thresholds.slow_host}")
    costly = f"({_ACTUAL_SHARE} >= {thresholds.host_kernel_share})"
    kernel_since, slow_kernel = require_two_windows(
        settings, "host:npu_slow_kernel", f"{costly} / {_EXPECTED_SHARE} > {thresholds.slow_host}"
    )
    # A kernel that already alerts on its own devices needs no second alert.
    baseline_verdicts = 'verdict:npu_slowdown:lasting{against="baseline", evidence=~"same_.*"}'
    straggler_exclusion = f"unless on ({job}) {query_stragglers(settings)}"
    return [
        host_since,
        kernel_since,
        build_alert(
            settings,
            "NpuHostSlow",
            "critical",
            add_owner_labels(settings, f"{slow_host}\n{straggler_exclusion}", HOST_OWNER),
            f"{host_text} {comparison_text} kernels and shapes",
            settings.timing.page_after,
            _format_description(settings),
        ),
        build_alert(
            settings,
            "NpuHostKernelSlow",
            "critical",
            add_owner_labels(
                settings,
                f"{slow_kernel}\n{straggler_exclusion}\nunless on ({job}) {SLOW_HOST}:since\n"
                f"unless on ({job}, kernel) {baseline_verdicts}\n"
                f'unless on ({job}) {baseline_verdicts[:-1]}, kernel=""}}',
                HOST_OWNER,
            ),
            f"{KERNEL_TEMPLATE} on {host_text} {comparison_text} shapes",
            settings.timing.page_after,
            _format_description(settings, "kernel"),
        ),
    ]
