"""Declares every setting. `loader` derives the flag, variable, TOML key and help text from each declaration."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from proftail.aggregation.core.config import AggregatorOptions
from proftail.aggregation.core.names import KernelNameNormalizer, NameRewrite
from proftail.config import converters
from proftail.config.fields import declare_field, validate_fields
from proftail.config.tailing_options import TailingOptions
from proftail.parsers.roles import KernelRole

DIRECTORY_COMMANDS = ("serve", "prune")  # These commands take DIR arguments.
HTTP_COMMANDS = ("serve", "demo")
AGGREGATING_COMMANDS = ("serve", "report", "dump", "compare", "timeline")
METRICS_COMMANDS = ("serve", "report")
WORKLOAD_COMMANDS = (*METRICS_COMMANDS, "prune")
PARSING_COMMANDS = ("serve", "report", "dump", "compare", "doctor", "timeline")


_serving_field = partial(declare_field, "serving")
_input_field = partial(declare_field, "what to read")
_label_field = partial(declare_field, "labels")
_slowdown_field = partial(declare_field, "slowdowns")
_timing_field = partial(declare_field, "timing")
_limit_field = partial(declare_field, "limits")

_parse_period = converters.create_range_parser(converters.parse_duration, 1, "s")
_parse_ratio = converters.create_range_parser(converters.parse_number, 1.01)


@dataclass(frozen=True)
class Root:
    """A directory to read, and how its runs are labelled."""

    path: Path
    workload: str
    path_pattern: re.Pattern[str] | None
    device_map: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Settings:
    """Durations are in seconds, and sizes in bytes. An invalid argument raises a `UserError` that names it."""

    dirs: tuple[Root, ...] = ()  # From DIR arguments, PROFTAIL_DIRS or the key `dirs`.

    listen: converters.Address = _serving_field(
        converters.parse_address,
        "HOST:PORT",
        "where to serve; :PORT means every interface",
        HTTP_COMMANDS,
        converters.DEFAULT_ADDRESS,
    )
    state_dir: Path | None = _serving_field(
        converters.parse_path,
        "DIR",
        "the daemon's state directory (default: one per daemon below $XDG_STATE_HOME/proftail)",
        (*DIRECTORY_COMMANDS, "baseline"),
    )
    web_config_file: Path | None = _serving_field(
        converters.parse_path, "FILE", "TLS and basic auth, in the Prometheus exporters' format", HTTP_COMMANDS
    )
    log_level: str = _serving_field(
        converters.create_choice_parser("debug", "info", "warning", "error"),
        "LEVEL",
        "debug, info, warning or error",
        default="info",
    )
    log_format: str = _serving_field(
        converters.create_choice_parser("auto", "json", "text"),
        "FORMAT",
        "json, text, or auto, which is text only on a terminal",
        default="auto",
    )

    include: tuple[str, ...] = _input_field(
        converters.parse_text, "GLOB", "read only runs at or below a path that matches", separator=","
    )
    exclude: tuple[str, ...] = _input_field(
        converters.parse_text, "GLOB", "skip runs and directories whose path matches", separator=","
    )
    include_host: tuple[str, ...] = _input_field(
        converters.parse_text,
        "GLOB",
        "read only runs whose recorded host name matches; self is this host",
        separator=",",
    )
    exclude_host: tuple[str, ...] = _input_field(
        converters.parse_text, "GLOB", "skip runs whose recorded host name matches", separator=","
    )
    ignore_older_than: float | None = _input_field(
        converters.parse_duration, "DURATION", "skip runs that had not changed for this long when found"
    )

    workload: str = _label_field(
        converters.parse_text,
        "NAME",
        "a stable name for what is run; each has its own baselines",
        WORKLOAD_COMMANDS,
        "default",
    )
    path_pattern: re.Pattern[str] | None = _label_field(
        converters.parse_label_pattern,
        "REGEX",
        "searched for in a run's path: a group named workload sets that label, and other named "
        "groups, such as job_id, user and pod, label npu_run_info",
        WORKLOAD_COMMANDS,
    )
    device_map: tuple[tuple[int, int], ...] = _label_field(
        converters.parse_device_pair,
        "RECORDED=ACTUAL",
        "turn a container's device number into the host's, as in 0=4",
        METRICS_COMMANDS,
        separator=",",
    )
    rewrite: tuple[tuple[str, str], ...] = _label_field(
        converters.parse_rewrite_rule,
        "REGEX=REPLACEMENT",
        "rename the kernels whose whole raw name matches",
        AGGREGATING_COMMANDS,
        separator="\n",
    )
    step_kernel: str | None = _label_field(
        converters.parse_text,
        "NAME",
        "the kernel or op type that begins each step, where a run marks none",
        AGGREGATING_COMMANDS,
    )
    kernel_role: tuple[tuple[KernelRole, str], ...] = _label_field(
        converters.parse_role_rule,
        "ROLE=GLOB",
        "say that kernels are waiting (for peers), varying (with tensor values), expert, collective or steady",
        AGGREGATING_COMMANDS,
        separator=",",
    )

    window: float = _slowdown_field(
        _parse_period,
        "DURATION",
        "the span of data that latency gauges and slowdown ratios cover",
        METRICS_COMMANDS,
        "5m",
    )
    baseline_adapt: float = _slowdown_field(
        _parse_period, "DURATION", "how slowly a baseline follows a lasting change", default="24h"
    )
    kernel_slow_ratio: float = _slowdown_field(
        _parse_ratio,
        "RATIO",
        "a kernel is slow from this multiple of its baseline",
        default=AggregatorOptions.kernel_slow_ratio,
    )
    device_slow_ratio: float = _slowdown_field(
        _parse_ratio,
        "RATIO",
        "a device is slow from this multiple of its baselines",
        default=AggregatorOptions.device_slow_ratio,
    )
    straggler_ratio: float = _slowdown_field(
        _parse_ratio,
        "RATIO",
        "a device straggles from this multiple of its peers' time",
        default=AggregatorOptions.straggler_ratio,
    )
    drift_ratio: float = _slowdown_field(
        _parse_ratio,
        "RATIO",
        "a kernel or device has drifted from this multiple of its reference",
        default=AggregatorOptions.drift_ratio,
    )

    checkpoint_interval: float = _timing_field(
        converters.parse_duration, "DURATION", "time between checkpoints while data arrives", default="1m"
    )
    poll_interval: float = _timing_field(
        converters.parse_duration, "DURATION", "time between looks at the runs being written", default="1s"
    )
    settle_time: float = _timing_field(
        converters.parse_duration,
        "DURATION",
        "how long a run must be quiet before a missing record is given up",
        default=f"{TailingOptions.settle_seconds:g}s",
    )
    forget_after: float = _timing_field(
        converters.parse_duration,
        "DURATION",
        "how long a deleted run is remembered, so that it is not counted again if it comes back",
        default="10m",
    )
    series_expiry: float = _timing_field(
        _parse_period, "DURATION", "how long a series that counts nothing stays on /metrics", default="24h"
    )

    max_series: int = _limit_field(
        converters.create_range_parser(converters.parse_count, 500),
        "N",
        "Prometheus series, over all workloads; past it, cheap kernels count as __other__",
        METRICS_COMMANDS,
        AggregatorOptions.max_series,
    )
    pin_kernel: tuple[str, ...] = _limit_field(
        converters.parse_text, "GLOB", "kernels that always keep their series", METRICS_COMMANDS, separator=","
    )
    max_pending_joins: int = _limit_field(
        converters.parse_count,
        "N",
        "records that may wait for their counterparts, in one table of a device",
        PARSING_COMMANDS,
        TailingOptions.max_pending,
    )
    max_names: int = _limit_field(
        converters.parse_count, "N", "entries in a run's name dictionary", PARSING_COMMANDS, TailingOptions.max_names
    )
    max_line_bytes: int = _limit_field(
        converters.parse_size,
        "SIZE",
        "the longest line or record",
        PARSING_COMMANDS,
        f"{TailingOptions.max_line_bytes >> 20}MiB",
    )

    pypto_ticks_per_us: float | None = declare_field(
        "sources",
        converters.parse_number,
        "RATE",
        "PyPTO's timer rate, if its files do not determine it",
        PARSING_COMMANDS,
    )

    def __post_init__(self) -> None:
        validate_fields(self)

    def create_root(self, path: Path) -> Root:
        """Return a `Root` for `path` with the global label settings."""
        return Root(path, self.workload, self.path_pattern, self.device_map)

    def create_tailing_options(self) -> TailingOptions:
        return TailingOptions(
            settle_seconds=self.settle_time,
            max_pending=self.max_pending_joins,
            max_names=self.max_names,
            max_line_bytes=self.max_line_bytes,
            pypto_ticks_per_us=self.pypto_ticks_per_us,
        )

    def create_name_normalizer(self) -> KernelNameNormalizer:
        return KernelNameNormalizer(self.create_aggregator_options().rewrites, self.kernel_role)

    def create_aggregator_options(self) -> AggregatorOptions:
        return AggregatorOptions(
            window_seconds=self.window,
            max_series=self.max_series,
            pinned_kernels=self.pin_kernel,
            rewrites=tuple(NameRewrite(*rule) for rule in self.rewrite),
            series_expiry_seconds=self.series_expiry,
            baseline_adapt_seconds=self.baseline_adapt,
            kernel_slow_ratio=self.kernel_slow_ratio,
            device_slow_ratio=self.device_slow_ratio,
            straggler_ratio=self.straggler_ratio,
            drift_ratio=self.drift_ratio,
            roles=self.kernel_role,
            step_kernel=self.step_kernel or "",
        )
