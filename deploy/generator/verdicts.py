"""Alerts on the daemon's verdicts: what is slower than its peers, its baseline or its reference."""

from deploy.generator.alerts import (
    KERNEL_TEMPLATE,
    RATIO_TEMPLATE,
    build_alert,
    build_lookup_template,
    format_device,
    format_top_kernel,
)
from deploy.generator.promql import query_last_value
from deploy.generator.recording import KERNEL_LABELS, LIVE_TIMESTAMP, Rule, build_recording_rule
from deploy.generator.settings import MonitoringSettings

SLOW_HOST = "host:npu_slow"
# The ratio of the current to the previous duration, for each verdict that has held for two windows.
_SUSTAINED_SLOWDOWN = "verdict:npu_slowdown:lasting"
_PROVEN, _UNPROVEN = 'evidence=~"same_.*"', 'evidence!~"same_.*"'
_DEVICE, _KERNEL = 'kernel=""', 'kernel!=""'
_PEERS, _BASELINE = 'against="peers"', 'against="baseline"'
_EVIDENCE_TEMPLATE = (
    '{{ if eq $labels.evidence "same_shapes" }}for the same shapes'
    '{{ else if eq $labels.evidence "same_step" }}in the same steps'
    '{{ else if eq $labels.evidence "no_shapes" }}but its shapes are unknown'
    "{{ else }}but its work varies with its data{{ end }}"
)


def _select_verdicts(against: str, *matchers: str) -> str:
    return f"""{_SUSTAINED_SLOWDOWN}{{{", ".join((f'against="{against}"', *matchers))}}}"""


def query_stragglers(settings: MonitoringSettings) -> str:
    """Return the expression for live devices that are provably slower than their peers."""
    return f"({_select_verdicts('peers', _PROVEN)} and on ({settings.device_labels}) {LIVE_TIMESTAMP})"


def build_verdict_rules(settings: MonitoringSettings) -> list[Rule]:
    """Return the rule that records the slowdown ratio of each sustained verdict."""
    subject = f"{settings.device_labels}, {KERNEL_LABELS}, against"
    after, before = (query_last_value(settings, f"npu_verdict_{phase}_seconds") for phase in ("after", "before"))
    # The peer comparison may lag the baseline comparison, so a sustained baseline verdict confirms it.
    confirmed = (
        f"{_query_verdict_windows(settings, _PEERS, _PROVEN)}\n"
        f"  and on ({settings.device_labels}) {_query_verdict_windows(settings, _BASELINE, _PROVEN)} >= 2"
    )
    return [
        build_recording_rule(
            _SUSTAINED_SLOWDOWN,
            f"({_query_verdict_windows(settings)} >= 2\nor {confirmed}) * 0\n+ on ({subject}) group_left ()"
            f" max by ({subject}) ({after} / {before})",
        )
    ]


def _query_verdict_windows(settings: MonitoringSettings, *matchers: str) -> str:
    """Return the expression for verdict window counts, which keep their last value only while the daemon is down."""
    name, device_presence = "npu_verdict_windows", settings.build_selector("npu_device_last_kernel_timestamp_seconds")
    during_outage = (
        f"({query_last_value(settings, name, *matchers)} unless on ({settings.device_labels}) {device_presence})"
    )
    return f"({settings.build_selector(name, *matchers)} or {during_outage})"


def _format_description(settings: MonitoringSettings) -> str:
    """Return a description template with the durations, their cost, what changed and the `compare` command."""

    def format_metric(metric: str, text: str) -> str:
        return build_lookup_template(settings, metric, text, "kernel", "op_type", "task_type", "against")

    duration = "{{ . | value | humanizeDuration }}"
    return (
        format_metric("npu_verdict_after_seconds", f"A call takes {duration}")
        + format_metric("npu_verdict_before_seconds", f" instead of {duration}")
        + format_metric("npu_verdict_lost_ratio", ", which costs {{ . | value | humanizePercentage }} of a step.")
        + format_metric(
            "npu_verdict_info",
            ' What differs: {{ . | label "changed" }}.{{ with . | label "compare" }} Run: {{ . }}{{ end }}',
        )
    )


def _filter_costly_kernels(settings: MonitoringSettings, verdict: str, name: str) -> str:
    """Return `verdict` restricted to kernels that reach `kernel_share` or already fire the alert `name`."""
    device, kernel = settings.device_labels, f"{settings.device_labels}, {KERNEL_LABELS}"
    seconds = f"max by ({kernel}) ({query_last_value(settings, 'npu_kernel_time_seconds_total')})"
    compute = f"max by ({device}) ({query_last_value(settings, 'npu_device_compute_seconds_total')})"
    # The totals mostly predate the slowdown, so the ratio scales them to the current share.
    return (
        f"{verdict} and on ({kernel}) (\n  {verdict} * on ({kernel}) group_left () {seconds}\n"
        f"  / on ({device}) group_left () {compute} >= {settings.thresholds.kernel_share}\n"
        f"  or {_select_firing_alerts(name)})"
    )


def _select_firing_alerts(name: str) -> str:
    return f'ALERTS{{alertname="{name}", alertstate="firing"}}'


def _build_verdict_alert(settings: MonitoringSettings, name: str, severity: str, expr: str, summary: str) -> Rule:
    pending_duration = settings.timing.page_after if severity == "critical" else settings.timing.warn_after
    return build_alert(settings, name, severity, expr, summary, pending_duration, _format_description(settings))


def build_slowdown_alerts(settings: MonitoringSettings) -> list[Rule]:
    """Return the slowdown alerts, one per cause.

    A straggler suppresses all others, a slow host its devices, and a slow device its kernels.
    """
    device, device_text = settings.device_labels, format_device(settings)
    live, straggler = f"and on ({device}) {LIVE_TIMESTAMP}", query_stragglers(settings)
    kernels = _select_verdicts("baseline", _KERNEL, _PROVEN)
    device_verdicts = _select_verdicts("baseline", _DEVICE, _PROVEN)
    many_slow_kernels = f"count by ({device}) ({kernels}) > {settings.thresholds.many_kernels}"
    unproven = _filter_costly_kernels(settings, _select_verdicts("baseline", _KERNEL, _UNPROVEN), "NpuSlowerOrBusier")
    slowest = format_top_kernel(settings, "the kernel that slowed most is", kernels)
    subject_template = '{{ or $labels.kernel "The work" }}'
    return [
        _build_verdict_alert(
            settings,
            "NpuDeviceStraggler",
            "critical",
            straggler,
            f"{device_text} takes {RATIO_TEMPLATE} as long as the host's other devices {_EVIDENCE_TEMPLATE}{slowest}",
        ),
        _build_verdict_alert(
            settings,
            "NpuDeviceSlow",
            "critical",
            f"{device_verdicts} {live}\nunless on ({device}) {straggler}\nunless on "
            f"({settings.job_labels}) {SLOW_HOST}:since",
            f"{device_text} takes {RATIO_TEMPLATE} as long as it used to {_EVIDENCE_TEMPLATE}{slowest}",
        ),
        _build_verdict_alert(
            settings,
            "NpuKernelRegression",
            "critical",
            f"{_filter_costly_kernels(settings, kernels, 'NpuKernelRegression')}\n{live}\n"
            f"unless on ({device}) ({many_slow_kernels} and on ({device}) {device_verdicts})\n"
            f"unless on ({device}) {straggler}",
            f"{KERNEL_TEMPLATE} on {device_text} takes {RATIO_TEMPLATE} as long as it used to {_EVIDENCE_TEMPLATE}",
        ),
        _build_verdict_alert(
            settings,
            "NpuSlowerOrBusier",
            "info",
            f"({_select_verdicts('baseline', _DEVICE, _UNPROVEN)} or {unproven})\n{live}",
            f"{subject_template} on {device_text} takes {RATIO_TEMPLATE} as long as it used to, "
            f"{_EVIDENCE_TEMPLATE}: it may only have more to do",
        ),
    ]


def build_drift_warnings(settings: MonitoringSettings) -> list[Rule]:
    """Return the drift alerts. They persist through pauses in profiling, since only accepting the change resolves
    them.
    """
    kernels = _filter_costly_kernels(settings, _select_verdicts("reference", _KERNEL, _PROVEN), "NpuKernelDrift")
    return [
        _build_verdict_alert(
            settings,
            name,
            "warning",
            f"{expr}\nand on ({settings.device_labels}) ({LIVE_TIMESTAMP} or {_select_firing_alerts(name)})",
            f"{subject} takes {RATIO_TEMPLATE} as long as its reference {_EVIDENCE_TEMPLATE}",
        )
        for name, expr, subject in (
            ("NpuDeviceDrift", _select_verdicts("reference", _DEVICE, _PROVEN), format_device(settings)),
            ("NpuKernelDrift", kernels, f"{KERNEL_TEMPLATE} on {format_device(settings)}"),
        )
    ]
