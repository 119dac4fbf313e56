"""Loads monitoring.toml, which documents each key."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

DEPLOY = Path(__file__).resolve().parents[1]
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration_seconds(duration: str) -> int:
    """Convert a `duration` such as "15m" to seconds. Raises `ValueError` for any other format."""
    if not re.fullmatch(r"[0-9]+[smhd]", str(duration)):
        raise ValueError(f'{duration!r} is not a duration such as "90s", "15m" or "3h"')
    return int(duration[:-1]) * _UNIT_SECONDS[duration[-1]]


@dataclass(frozen=True)
class AlertTiming:
    """The `[timing]` table, whose values are Prometheus durations."""

    interval: str
    usual_interval: str
    fresh: str
    longest_gap: str
    two_windows: str
    restart: str
    page_after: str
    warn_after: str

    def __post_init__(self) -> None:
        for duration in vars(self).values():
            parse_duration_seconds(duration)


@dataclass(frozen=True)
class AlertThresholds:
    """The `[thresholds]` table."""

    kernel_share: float
    many_kernels: int
    slow_host: float
    slow_steps: float
    mac_fall: float
    time_share_rise: float
    ai_cpu_share: float
    unattributed_share: float
    folded_share: float
    backlog_bytes: int
    free_share: float = 0.1
    host_kernel_share: float = 0.05

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) not in (int, float):
                raise ValueError(f"thresholds.{name} must be a number, not {value!r}")


@dataclass(frozen=True)
class LatencyBudget:
    """One `[[budgets]]` entry: the p99 limit for the workloads and kernels that match its patterns."""

    workload: str
    kernel: str
    p99_seconds: float


@dataclass(frozen=True)
class MonitoringSettings:
    """The whole of monitoring.toml. The field names are the file's keys."""

    selector: str
    host_label: str
    runbook_url: str
    timing: AlertTiming
    thresholds: AlertThresholds
    budgets: tuple[LatencyBudget, ...]
    page_url: str = "http://{address}/"

    def build_selector(self, metric: str, *matchers: str) -> str:
        """Return a PromQL selector for the daemon's `metric`, with additional `matchers`."""
        return f"{metric}{{{', '.join(filter(None, (self.selector, *matchers)))}}}"

    @property
    def job_labels(self) -> str:
        """The labels that identify a workload on one host."""
        return f"{self.host_label}, workload"

    @property
    def device_labels(self) -> str:
        """The labels that identify one device of a workload on one host."""
        return f"{self.job_labels}, device"


def load_monitoring_settings(path: Path = DEPLOY / "monitoring.toml") -> MonitoringSettings:
    """Return the settings in `path`. Raises `OSError`, or `ValueError` that names a missing, unknown or invalid key."""
    table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    try:
        return MonitoringSettings(
            timing=AlertTiming(**table.pop("timing", {})),
            thresholds=AlertThresholds(**table.pop("thresholds", {})),
            budgets=tuple(LatencyBudget(**budget) for budget in table.pop("budgets", ())),
            **table,
        )
    except TypeError as error:
        raise ValueError(str(error).replace(".__init__()", ":")) from None
