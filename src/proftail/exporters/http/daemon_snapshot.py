"""The state that a running daemon exposes to its HTTP server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from proftail.aggregation.core.metric_family import MetricFamily
lazy from proftail.aggregation.live.snapshot.model import Snapshot


class RootStatus(NamedTuple):
    """The status of one watched directory."""

    path: str
    problem: str  # Why it cannot be read; empty if it can.


class RunStatus(NamedTuple):
    """The read progress of one run."""

    path: str
    source: str
    workload: str
    state: str  # As in the `state` label of proftail_runs.
    read_bytes: int
    backlog_bytes: int
    kernels: int  # Executions and results counted so far.
    changed: float  # When one of its files last grew, in Unix seconds.
    problem: str  # Why it is rejected, skipped or empty, or else its latest diagnostic.
    account: Mapping[str, object] | None  # Its completeness and execution counts.


class WindowStatus(NamedTuple):
    """The status of a workload's profiling windows. Times are in Unix seconds, or None if the event has not
    occurred.
    """

    workload: str
    outcomes: Mapping[str, int]
    last_outcome: str | None
    last_cause: str
    last_time: float | None
    last_success_time: float | None
    interval_seconds: float | None  # This and `scheduled_time` are None unless windows are scheduled.
    scheduled_time: float | None
    open_seconds: float
    stall_seconds: float
    written_bytes: float


@dataclass(frozen=True, eq=False)
class DaemonSnapshot:
    """The daemon's consistent state at one instant. It is immutable, so any thread may read it."""

    time: float  # Unix seconds.
    families: Sequence[MetricFamily]  # All of /metrics: the aggregator's families and the self-metrics.
    snapshot: Snapshot
    roots: Sequence[RootStatus]
    runs: Sequence[RunStatus]  # The live and the most recent ones, at most a few hundred.
    run_count: int  # Includes the runs omitted from `runs`.
    windows: Sequence[WindowStatus]


class Backend(Protocol):
    """The daemon's interface to the HTTP server. Its methods are called on the event loop."""

    def is_healthy(self) -> bool:
        """Return whether the pipeline is making progress."""

    def is_ready(self) -> bool:
        """Return whether the daemon is ready to be scraped."""

    async def get_snapshot(self) -> DaemonSnapshot | None:
        """Return the newest snapshot, or None before the first. The server renders each object only once."""
