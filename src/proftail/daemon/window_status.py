"""The status files that `proftail window` writes, and the metrics that the daemon derives from them.

Each host has one in the output directory, `.proftail/HOST.json`. A job can write there, so the file contains no path,
address or PID. At worst a forged one delays a window, or causes a redundant stop request to vLLM.
"""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Annotated

import msgspec

from proftail.aggregation.core.metric_family import Labels, MetricFamily
from proftail.aggregation.core.names import sanitize_label
from proftail.common.files import open_regular
from proftail.common.metrics import MetricSpec, declare_metrics
from proftail.config.settings import Root
from proftail.daemon.tailing.run_selector import RunSelector, build_origin
from proftail.exporters.http.daemon_snapshot import WindowStatus

STATUS_DIRECTORY_NAME = ".proftail"
STATUS_FILE_BYTES = 4096
MAX_WORKLOADS = 32
MAX_HOSTS = 4096  # Per output directory.
_CPU_SHARE = 0.0005

BoundedFloat = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
BoundedCount = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]


class WindowOutcome(StrEnum):
    """How a profiling window ended."""

    SUCCESS = "success"  # Every rank that started a run finished it, with kernels.
    EMPTY = "empty"  # The runs finished without a kernel.
    UNFINISHED = "unfinished"  # A run began and did not end.
    TIMEOUT = "timeout"  # The request was sent, and no run started.
    REFUSED = "refused"  # Rejected by the job, or by a blocking preflight check.
    NO_JOB = "no_job"
    BUSY = "busy"
    NO_SPACE = "no_space"
    INTERRUPTED = "interrupted"  # A signal or the job's exit ended the wait.


class WindowStatusRecord(msgspec.Struct):
    """The content of a status file. Times are in Unix seconds, with 0 for never."""

    outcomes: dict[WindowOutcome, BoundedCount] = {}
    outcome: WindowOutcome | None = None  # Of the last window, like the next two.
    cause: str = ""
    ended_at: BoundedFloat = 0.0
    succeeded_at: BoundedFloat = 0.0
    consecutive_failures: BoundedCount = msgspec.field(
        default=0, name="strikes"
    )  # Consecutive failures that trigger backoff.
    step_bytes: BoundedFloat = 0.0  # Bytes per step in the last successful window, over all ranks.
    open_seconds: BoundedFloat = 0.0
    stall_seconds: BoundedFloat = 0.0
    written_bytes: BoundedFloat = 0.0
    every: BoundedFloat = 0.0
    scheduled_at: BoundedFloat = 0.0
    scheduled_until: BoundedFloat = 0.0  # A lease, because a killed scheduler cannot clear it.
    session_started_at: BoundedFloat = 0.0  # When a vLLM session that may still be open was requested.
    pending_request_step: int | None = None  # The job's step while a dynolog request is unanswered.


def decode_status(content: bytes) -> WindowStatusRecord | None:
    """Return the record in `content`, or None if it is invalid."""
    try:
        return msgspec.json.decode(content, type=WindowStatusRecord)
    except ValueError, RecursionError:
        return None


class WindowStatusReader:
    """Reads the status files under one root, in the directories that its scanner registers. Only the root's thread may
    call it.
    """

    def __init__(self, root: Root, selection: RunSelector) -> None:
        self.records: Sequence[tuple[str, WindowStatusRecord]] = ()  # Any thread may read this.
        self._root, self._selection = root, selection
        self._directories: set[str] = set()
        self._records_by_path: dict[str, tuple[str, WindowStatusRecord]] = {}
        self._read_at = self._interval_seconds = 0.0

    def register_directory(self, directory: str) -> bool:
        """Register `directory` and return True if it is a status directory, which the scanner must then skip."""
        if is_status_directory := os.path.basename(directory) == STATUS_DIRECTORY_NAME:
            self._directories.add(directory)
        return is_status_directory

    def refresh_records(self, now: float) -> None:
        """Reread the status files, at intervals that limit the cost to `_CPU_SHARE` of a core. `now` is monotonic."""
        if 0 <= now - self._read_at < self._interval_seconds:
            return
        cpu_start, previous_records, self._records_by_path = time.thread_time(), self._records_by_path, {}
        for directory in list(self._directories):
            try:
                names = os.listdir(directory)
            except FileNotFoundError:
                self._directories.remove(directory)
                continue
            except OSError:
                continue
            for name in names[: 2 * MAX_HOSTS]:  # Each may have a control directory, too.
                path = os.path.join(directory, name)
                # It is rewritten in place, so a read may be torn.
                if name.endswith(".json") and (entry := self._read_record(path) or previous_records.get(path)):
                    self._records_by_path[path] = entry
        self.records = list(self._records_by_path.values())
        self._read_at, self._interval_seconds = now, (time.thread_time() - cpu_start) / _CPU_SHARE

    def _read_record(self, path: str) -> tuple[str, WindowStatusRecord] | None:
        """Return the workload label that a run beside `path` would have, and the file's record, or None if it is
        filtered out or invalid.
        """
        output, _, name = path.rpartition(f"/{STATUS_DIRECTORY_NAME}/")
        host = name.removesuffix(".json")
        run = f"{output}/{host}_0_0_ascend_pt/PROF_0"
        if not self._selection.is_run_included(run) or self._selection.get_ignore_reason(host, 0):
            return None
        with suppress(OSError), open(open_regular(path, follow_links=False), "rb") as file:
            if record := decode_status(file.read(STATUS_FILE_BYTES)):
                return sanitize_label(build_origin("", run, self._root).workload), record
        return None


def build_statuses(
    workload_records: Iterable[tuple[str, WindowStatusRecord]], now: float, expiry: float
) -> list[WindowStatus]:
    """Return a status for each workload that is scheduled or has had a window within `expiry` seconds."""
    groups: dict[str, list[WindowStatusRecord]] = {}
    for workload, record in workload_records:
        groups.setdefault(workload, []).append(record)
    merged = (_merge_records(workload, records, now) for workload, records in groups.items())
    current = [s for s in merged if s.interval_seconds or now - (s.last_time or 0) < expiry]
    current.sort(key=lambda status: (not status.interval_seconds, -(status.last_time or 0)))
    return sorted(current[:MAX_WORKLOADS], key=lambda status: status.workload)


def _merge_records(workload: str, records: Sequence[WindowStatusRecord], now: float) -> WindowStatus:
    """Merge the `records` of one workload: sum their totals, and take the last outcome and the shortest active
    interval.
    """
    last = max(records, key=lambda record: record.ended_at)
    scheduled = [record for record in records if record.every and now < record.scheduled_until]
    counts = {outcome: sum(record.outcomes.get(outcome, 0) for record in records) for outcome in WindowOutcome}
    return WindowStatus(
        workload,
        {outcome.value: n for outcome, n in counts.items() if n or outcome is WindowOutcome.SUCCESS},
        last.outcome.value if last.outcome else None,
        last.cause,
        last.ended_at or None,
        max(record.succeeded_at for record in records) or None,
        min((record.every for record in scheduled), default=None),
        min((record.scheduled_at for record in scheduled), default=None),
        sum(record.open_seconds for record in records),
        sum(record.stall_seconds for record in records),
        sum(record.written_bytes for record in records),
    )


_OUTCOME_METRIC = MetricSpec(
    "npu_windows_total",
    "counter",
    f"Windows by how they ended: {', '.join(f'`{outcome.value}`' for outcome in WindowOutcome)}.",
    ("workload", "outcome"),
)
_STATUS_METRICS = declare_metrics(
    {
        ("workload",): {
            "npu_window_last_success_timestamp_seconds": "When a window last gave kernels.",
            "npu_window_interval_seconds": "Time between windows, while they are scheduled.",
            "npu_window_scheduled_timestamp_seconds": "When the schedule began.",
            "npu_window_open_seconds_total": "Time that the job ran under the profiler.",
            "npu_window_stall_seconds_total": "A lower bound on the time for which the profiler's starts and stops "
            "held up the job.",
            "npu_window_written_bytes_total": "Bytes that windows wrote.",
        }
    }
)
METRICS = (_OUTCOME_METRIC, *_STATUS_METRICS.values())
SERIES_PER_WORKLOAD = len(WindowOutcome) + len(_STATUS_METRICS)  # The maximum per workload.


def build_families(workload_statuses: Sequence[WindowStatus]) -> list[MetricFamily]:
    """Return the `npu_window_*` metric families by workload, omitting values that are None."""
    values: dict[str, dict[Labels, float]] = {name: {} for name in _STATUS_METRICS}
    for status in workload_statuses:
        for name, value in _get_status_values(status).items():
            if value is not None:
                values[name][status.workload,] = value
    counts: dict[Labels, float] = {
        (s.workload, outcome): n for s in workload_statuses for outcome, n in s.outcomes.items()
    }
    status_families = (MetricFamily.from_mapping(spec, values[name]) for name, spec in _STATUS_METRICS.items())
    return [MetricFamily.from_mapping(_OUTCOME_METRIC, counts), *status_families]


def _get_status_values(status: WindowStatus) -> dict[str, float | None]:
    """Return the values of `status` by metric name. None means absent."""
    return {
        "npu_window_last_success_timestamp_seconds": status.last_success_time,
        "npu_window_interval_seconds": status.interval_seconds,
        "npu_window_scheduled_timestamp_seconds": status.scheduled_time,
        "npu_window_open_seconds_total": status.open_seconds,
        "npu_window_stall_seconds_total": status.stall_seconds,
        "npu_window_written_bytes_total": status.written_bytes,
    }
