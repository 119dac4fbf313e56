"""Alert rules for benchmark results and for the daemon itself."""

from deploy.generator.alerts import (
    PERCENT_TEMPLATE,
    WORKLOAD_TEMPLATE,
    build_alert,
    build_sustained_warning,
    format_device,
    format_host,
)
from deploy.generator.promql import query_last_value
from deploy.generator.recording import (
    LIVE_TIMESTAMP,
    Rule,
    build_recording_rule,
    query_interval_growth,
    query_last_burst,
)
from deploy.generator.settings import MonitoringSettings, parse_duration_seconds
from proftail.daemon.tailing.drop_reasons import HARMLESS_REASONS

MAX_MISSED_WINDOWS = 3


def build_benchmark_warnings(settings: MonitoringSettings) -> list[Rule]:
    """Return the TTK failure rules. Results have no timestamp, so only failures that appear between scrapes alert."""
    failed = "npu_ttk_cases", 'status="FAIL"'
    return [
        build_recording_rule("host:npu_ttk_failures:growth", query_interval_growth(settings, *failed)),
        build_alert(
            settings,
            "NpuTtkPrecisionFailures",
            "warning",
            f"{query_last_value(settings, *failed)} > 0\nand sum_over_time(host:npu_ttk_failures:growth[1d]) > 0",
            f"TTK on {format_host(settings)} ({WORKLOAD_TEMPLATE}) has {{{{ $value }}}} precision failures",
            settings.timing.warn_after,
        ),
    ]


def _build_data_loss_warnings(settings: MonitoringSettings) -> list[Rule]:
    """Return the rules that warn about incomplete runs and lost data."""
    slices = query_interval_growth(settings, "proftail_lost_slices_total")
    losses = [f'label_replace({slices}, "reason", "lost_slices", "", "")']
    incomplete = query_interval_growth(settings, "proftail_incomplete_runs_total")
    harmful = f'reason!~"{"|".join(sorted(HARMLESS_REASONS))}"'
    losses += [
        f"({query_interval_growth(settings, f'proftail_{counter_name}_total', harmful)})"
        for counter_name in ("dropped_records", "skipped_bytes")
    ]
    return [
        build_recording_rule("host:proftail_incomplete_runs:growth", f"({incomplete}) > 0"),
        build_alert(
            settings,
            "ProftailRunsIncomplete",
            "warning",
            "sum_over_time(host:proftail_incomplete_runs:growth[1h]) > 0",
            f"proftail on {format_host(settings)} could not count all of {{{{ $value }}}} run(s): "
            f"{{{{ $labels.reason }}}}",
            settings.timing.warn_after,
        ),
        build_recording_rule("host:proftail_losses:growth", "\nor ".join(f"{loss} > 0" for loss in losses)),
        build_alert(
            settings,
            "ProftailLosingData",
            "warning",
            "sum_over_time(host:proftail_losses:growth[1h]) > 0",
            f"proftail on {format_host(settings)} lost profiler data: {{{{ $labels.reason }}}}",
            settings.timing.warn_after,
        ),
    ]


def build_daemon_warnings(settings: MonitoringSettings) -> list[Rule]:
    """Return the rules that warn about the daemon's availability, backlog, state, disk and coverage."""
    thresholds, daemon = settings.thresholds, f"proftail on {format_host(settings)}"
    backlog = settings.build_selector("proftail_backlog_bytes")
    return [
        build_alert(
            settings,
            "ProftailDown",
            "warning",
            f"{settings.build_selector('up')} == 0",
            f"{daemon} cannot be scraped",
            settings.timing.restart,
        ),
        build_alert(
            settings,
            "ProftailFallingBehind",
            "warning",
            f"{backlog} > {thresholds.backlog_bytes} and deriv({backlog}[10m]) >= 0",
            f"{daemon} has {{{{ $value | humanize }}}}B to read and is not catching up",
            "15m",
        ),
        *_build_data_loss_warnings(settings),
        build_alert(
            settings,
            "ProftailCheckpointsFailing",
            "warning",
            f"increase({settings.build_selector('proftail_checkpoint_failures_total')}[10m]) > 0",
            f"{daemon} cannot save its state",
            "15m",
        ),
        build_alert(
            settings,
            "ProftailRootUnreadable",
            "warning",
            f"{settings.build_selector('proftail_root_up')} == 0",
            f"{daemon} cannot read watched folder number {{{{ $labels.root }}}}",
            "15m",
        ),
        build_alert(
            settings,
            "ProftailDiskFilling",
            "warning",
            f"{settings.build_selector('proftail_root_free_bytes')}\n"
            f"/ ({settings.build_selector('proftail_root_capacity_bytes')} > 0) < {thresholds.free_share}",
            f"Watched folder number {{{{ $labels.root }}}} on {format_host(settings)} has only "
            f"{PERCENT_TEMPLATE} of its disk free",
            "15m",
        ),
        *build_sustained_warning(
            settings,
            "ProftailUnattributedTasks",
            "device:npu_unattributed",
            f"{query_last_burst(settings, 'unattributed_share')} > {thresholds.unattributed_share}",
            f"{PERCENT_TEMPLATE} of the compute time on {format_device(settings)} belongs to no known kernel",
        ),
        *build_sustained_warning(
            settings,
            "ProftailSeriesFolded",
            "device:npu_folded",
            f"{query_last_burst(settings, 'folded_share')} > {thresholds.folded_share}",
            f"{PERCENT_TEMPLATE} of the compute time on {format_device(settings)} is folded into __other__",
        ),
    ]


def build_window_warnings(settings: MonitoringSettings) -> list[Rule]:
    """Return the alert on missed profiling windows, per workload so that a live one cannot mask a failed one."""
    success = query_last_value(settings, "npu_window_last_success_timestamp_seconds")
    scheduled_time = query_last_value(settings, "npu_window_scheduled_timestamp_seconds")
    # A window is counted only when it ends, which may take its whole timeout.
    timeout = f"{MAX_MISSED_WINDOWS} * {query_last_value(settings, 'npu_window_interval_seconds')} + 300"
    return [
        build_alert(
            settings,
            "NpuWindowsSilent",
            "warning",
            f"time() - (({success} > {scheduled_time})\n  or {scheduled_time})\n> {timeout}",
            f"{WORKLOAD_TEMPLATE} on {format_host(settings)} has had no good profiling window for "
            f"{{{{ $value | humanizeDuration }}}}",
            settings.timing.warn_after,
        )
    ]


def build_profiling_stopped_warnings(settings: MonitoringSettings) -> list[Rule]:
    """Return the opt-in alert for hosts that should always be profiled."""
    gap, up = settings.timing.longest_gap, settings.build_selector("up")
    recent = f"time() - max_over_time({LIVE_TIMESTAMP}[{gap}]) < {parse_duration_seconds(gap)}"
    return [
        build_alert(
            settings,
            "NpuProfilingStopped",
            "warning",
            f"{up} == 1 and {up} offset {gap}\nunless on ({settings.host_label}) {recent}",
            f"No kernel has been profiled on {format_host(settings)} for {gap}",
            settings.timing.warn_after,
        )
    ]
