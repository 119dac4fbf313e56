"""Builders for alert rules, and the warnings about a job. Each alert has an entry in docs/runbook.md."""

import json
from collections.abc import Sequence

from deploy.generator.promql import query_last_value
from deploy.generator.recording import (
    LIVE_TIMESTAMP,
    MAC_SELECTOR,
    Rule,
    add_owner_labels,
    build_recording_rule,
    query_daily_median,
    query_last_burst,
)
from deploy.generator.settings import MonitoringSettings, parse_duration_seconds

RATIO_TEMPLATE = '{{ $value | printf "%.2f" }} times'
PERCENT_TEMPLATE = "{{ $value | humanizePercentage }}"
KERNEL_TEMPLATE = "{{ $labels.kernel }}"
WORKLOAD_TEMPLATE = "{{ $labels.workload }}"
# Without at least this slowdown at equal shapes, a lower MAC ratio only reflects a change of shapes.
MIN_MAC_SLOWDOWN = 1.1
PORT = 10910  # The daemon's default port, for a host label without one.
_IDLE_CAUSE_TEMPLATE = (
    '{{ if eq (. | label "cause") "host" }}, waiting for the host to launch work'
    '{{ else if eq (. | label "cause") "queued" }}, with work launched but not started'
    "{{ else }}, for a cause that its source does not record{{ end }}"
)


def format_host(settings: MonitoringSettings) -> str:
    """Return the template that expands to the alert's host."""
    return f"{{{{ $labels.{settings.host_label} }}}}"


def format_device(settings: MonitoringSettings) -> str:
    """Return the template that expands to the alert's host, device and workload."""
    return f"{format_host(settings)} device {{{{ $labels.device }}}} ({WORKLOAD_TEMPLATE})"


def build_alert(
    settings: MonitoringSettings,
    name: str,
    severity: str,
    expr: str,
    summary: str,
    pending_duration: str,
    description: str = "",
) -> Rule:
    """Return an alert rule with links to the runbook and the daemon's page. `pending_duration` is its `for`."""
    address = f'{{{{ reReplaceAll "^[^:]*$" "${{0}}:{PORT}" $labels.{settings.host_label} }}}}'
    device = "{{ with $labels.device }}&device={{ urlquery . }}{{ end }}"
    scope = "{{ with $labels.workload }}#workload={{ urlquery . }}" + device + "{{ end }}"
    annotations = {
        "summary": summary,
        "description": description,
        "runbook_url": f"{settings.runbook_url.replace('{address}', address)}#{name.lower()}",
        "page_url": settings.page_url.replace("{address}", address) + scope,
    }
    return {
        "alert": name,
        "expr": expr,
        "for": pending_duration,
        "labels": {"severity": severity},
        "annotations": {key: text for key, text in annotations.items() if text},
    }


def build_lookup_template(
    settings: MonitoringSettings, expr: str, text: str, *extra_labels: str, scope: Sequence[str] = ()
) -> str:
    """Return a template that expands `text` for the highest series of `expr` on the alert's device, if any.

    The result is not a label, because the alert would resolve and fire again whenever it changed. Matchers for the
    alert's labels are inserted in the first metric's braces, which are optional. `scope` replaces the device labels,
    and `extra_labels` adds to them.
    """
    labels = [*(scope or settings.device_labels.split(", ")), *extra_labels]
    metric, _, suffix = expr.partition("{")
    selector = ", ".join(f"{label}=%q" for label in labels)
    suffix = suffix or "}"
    filtered_expr = f"{metric}{{{selector}{'' if suffix.startswith('}') else ', '}{suffix}"
    values = " ".join(f"$labels.{label}" for label in labels)
    query_pipeline = f"printf `topk(1, {filtered_expr})` {values} | query"
    return f"{{{{ range {query_pipeline} }}}}{text}{{{{ end }}}}"


def format_top_kernel(settings: MonitoringSettings, prefix: str, expr: str) -> str:
    """Return a template that names the kernel with the highest value of `expr`, after `prefix`."""
    return build_lookup_template(settings, expr, f'; {prefix} {{{{ . | label "kernel" }}}}')


def require_two_windows(settings: MonitoringSettings, name: str, condition: str) -> tuple[Rule, str]:
    """Return a recording rule, and an expression that equals `condition` once it has held for two windows.

    `for` cannot do this, because a gauge keeps one burst's value until the next. The rule therefore records the data's
    timestamp at the start of the condition, and the data must advance a window beyond it.
    """
    scope = settings.job_labels if name.startswith("host:") else settings.device_labels
    start_metric, newest = f"{name}:since", f"max by ({scope}) ({LIVE_TIMESTAMP})"
    start_expr = f"({start_metric} and ({condition}))\nor (({condition}) * 0 + on ({scope}) group_left () {newest})"
    elapsed = f"{newest} - on ({scope}) group_right () {start_metric}"
    return build_recording_rule(
        start_metric, start_expr
    ), f"({condition})\nand {elapsed} > {parse_duration_seconds(settings.timing.two_windows)}"


def build_sustained_warning(
    settings: MonitoringSettings, name: str, record_name: str, condition: str, summary: str
) -> list[Rule]:
    """Return the rules of a warning that fires when `condition` holds on a live device for two windows."""
    rule, expr = require_two_windows(settings, record_name, condition)
    pending_duration = settings.timing.warn_after
    return [rule, build_alert(settings, name, "warning", add_owner_labels(settings, expr), summary, pending_duration)]


def build_budget_warnings(settings: MonitoringSettings) -> list[Rule]:
    """Return the rules that warn when a kernel's p99 latency exceeds its configured budget."""
    if not settings.budgets:
        return []
    over_budget = "\nor ".join(
        query_last_value(
            settings,
            "npu_kernel_latency_p99_seconds",
            f"workload=~{json.dumps(budget.workload, ensure_ascii=False)}",
            f"kernel=~{json.dumps(budget.kernel, ensure_ascii=False)}",
            'kernel!="__other__"',
        )
        + f" > {float(budget.p99_seconds)}"
        for budget in settings.budgets
    )
    summary = f"{KERNEL_TEMPLATE} on {format_device(settings)} is over budget with a p99 of"
    summary += " {{ $value | humanizeDuration }}"
    return build_sustained_warning(settings, "NpuKernelOverBudget", "kernel:npu_over_budget", over_budget, summary)


def build_efficiency_warnings(settings: MonitoringSettings) -> list[Rule]:
    """Return the rules that warn about step time, MAC ratio, idle time, communication and AI CPU time."""
    thresholds, device_text = settings.thresholds, format_device(settings)

    def compare_with_median(name: str, operator: str) -> str:
        return f"{query_last_burst(settings, name)} {operator} {query_daily_median(settings, f'device:npu_{name}')}"

    mac_fell = (
        f"{query_last_value(settings, *MAC_SELECTOR)} / "
        f"{query_daily_median(settings, 'kernel:npu_mac_ratio')} < {thresholds.mac_fall}\n"
        f"and on ({settings.device_labels}, kernel)"
        f" {query_last_value(settings, 'npu_kernel_slowdown_ratio')} > {MIN_MAC_SLOWDOWN}\n"
        f"and on ({settings.device_labels}, kernel) {query_last_value(settings, 'npu_kernel_slow_windows')} > 0"
    )
    on_ai_cpu = format_top_kernel(settings, "most of it in", 'npu_kernel_time_seconds_total{task_type="AI_CPU"}')
    cause = build_lookup_template(settings, "device:npu_idle_cause_share:rise", _IDLE_CAUSE_TEMPLATE)
    return [
        build_recording_rule("device:npu_idle_cause_share:rise", compare_with_median("idle_cause_share", "-")),
        *build_sustained_warning(
            settings,
            "NpuStepsSlower",
            "device:npu_slow_steps",
            f"{compare_with_median('seconds_per_step', '/')} > {thresholds.slow_steps}",
            f"Steps on {device_text} take {RATIO_TEMPLATE} as long as usual",
        ),
        *build_sustained_warning(
            settings,
            "NpuKernelMacRatioFell",
            "kernel:npu_mac_fell",
            mac_fell,
            f"The MAC ratio of {KERNEL_TEMPLATE} on {device_text} is {PERCENT_TEMPLATE} of its usual value",
        ),
        *build_sustained_warning(
            settings,
            "NpuIdleTimeRose",
            "device:npu_idle_rose",
            f"{compare_with_median('idle_share', '-')} > {thresholds.time_share_rise}",
            f"{device_text} is idle for a further {PERCENT_TEMPLATE} of its time{cause}",
        ),
        *build_sustained_warning(
            settings,
            "NpuCommunicationTimeRose",
            "device:npu_communication_rose",
            f"{compare_with_median('communication_share', '-')} > {thresholds.time_share_rise}",
            f"{device_text} waits on communication for a further {PERCENT_TEMPLATE} of its time",
        ),
        *build_sustained_warning(
            settings,
            "NpuTimeOnAiCpu",
            "device:npu_on_ai_cpu",
            f"{query_last_burst(settings, 'ai_cpu_share')} > {thresholds.ai_cpu_share}",
            f"{device_text} spends {PERCENT_TEMPLATE} of its compute time on AI CPU{on_ai_cpu}",
        ),
    ]
