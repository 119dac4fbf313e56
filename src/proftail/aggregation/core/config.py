"""The aggregator's configuration, and the origin of a batch."""

from dataclasses import dataclass
from typing import NamedTuple

from proftail.aggregation.core.names import NameRewrite, RolePatterns


class RunOrigin(NamedTuple):
    """The run that a batch belongs to."""

    run_id: str
    workload: str
    labels: tuple[tuple[str, str], ...] = ()  # The owner, as (name, value): job_id, user, pod.
    path: str = ""  # The run's path, as an argument for `compare`.
    modified_at: float = 0.0  # The Unix time at which its files were last modified. It orders benchmark results.


@dataclass(frozen=True)
class AggregatorOptions:
    """`config.settings.Settings` validates these values."""

    window_seconds: float = 300.0
    max_series: int = 20_000  # For the whole host. 2,000 is the lean profile.
    series_expiry_seconds: float = 86_400.0  # A series that is not incremented for this long is removed.
    pinned_kernels: tuple[str, ...] = ()  # Shell patterns for the `kernel` label.
    rewrites: tuple[NameRewrite, ...] = ()
    baseline_adapt_seconds: float = 86_400.0
    kernel_slow_ratio: float = 1.15  # From these three ratios on, a window counts as slow.
    device_slow_ratio: float = 1.1
    straggler_ratio: float = 1.05
    step_kernel: str = ""  # The kernel with which each step begins, in the runs that have it.
    drift_ratio: float = 1.1
    roles: RolePatterns = ()
