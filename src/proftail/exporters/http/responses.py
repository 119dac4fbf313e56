"""The response bodies of the JSON API, which the server builds and `proftail top` decodes. docs/web.md describes them.

Each field states its JSON name, so that renaming an attribute cannot change the API. Times are in seconds, and None
means unknown. This module must not import NumPy, which `top` does without.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import UNSET, Struct, UnsetType, field


class NoticeJson(Struct, kw_only=True):
    """Why data is missing, and what to do about it. Commands in `advice` are in backticks."""

    reason: str = field(name="reason")
    title: str = field(name="title")
    text: str = field(name="text")
    advice: str = field(name="advice")


class ChangeJson(Struct, kw_only=True):
    """A run attribute that differs between the last good run and the slow one."""

    what: str = field(name="what")
    before: str = field(name="before")
    after: str = field(name="after")


class FindingJson(Struct, kw_only=True):
    """One cause of a slowdown. The fields from `against` on are those of the slowest `device`."""

    kind: str = field(name="kind")
    workload: str = field(name="workload")
    devices: list[str] = field(name="devices")
    kernel_id: str | None = field(name="kernel_id")
    ratio: float = field(name="ratio")
    windows: int = field(name="windows")
    last_kernel_timestamp: float | None = field(name="last_kernel_timestamp")
    title: str = field(name="title")
    text: str = field(name="text")
    against: str = field(name="against")
    evidence: str = field(name="evidence")
    host: str = field(name="host")
    owner: dict[str, str] = field(name="owner")
    before_seconds: float | None = field(name="before_seconds")
    after_seconds: float | None = field(name="after_seconds")
    lost_ratio: float = field(name="lost_ratio")
    changes: list[ChangeJson] = field(name="changes")
    compare: str | None = field(name="compare")
    explanation: str = field(name="explanation")
    device: str = field(name="device")


class AdviceJson(Struct, kw_only=True):
    """A suggested remedy and the time that it addresses."""

    workload: str = field(name="workload")
    kind: str = field(name="kind")
    title: str = field(name="title")
    text: str = field(name="text")
    seconds: float = field(name="seconds")
    share: float = field(name="share")


class DeviceJson(Struct, kw_only=True):
    """The totals and the current window of one device of a workload."""

    workload: str = field(name="workload")
    device: str = field(name="device")
    run: dict[str, str] = field(name="run")
    calls: int = field(name="calls")
    kernel_seconds: float = field(name="kernel_seconds")
    compute_seconds: float = field(name="compute_seconds")
    communication_seconds: float = field(name="communication_seconds")
    idle_seconds: float = field(name="idle_seconds")
    steps: int = field(name="steps")
    step_seconds: float = field(name="step_seconds")
    last_kernel_timestamp: float | None = field(name="last_kernel_timestamp")
    busy_ratio: float | None = field(name="busy_ratio")
    slowdown_ratio: float | None = field(name="slowdown_ratio")
    slow_windows: int = field(name="slow_windows")
    baseline_coverage_ratio: float | None = field(name="baseline_coverage_ratio")
    straggler_ratio: float | None = field(name="straggler_ratio")
    straggler_windows: int = field(name="straggler_windows")
    idle_cause_seconds: dict[str, float] = field(name="idle_cause_seconds")
    inferred_steps: int = field(name="inferred_steps")
    waiting_seconds: float = field(name="waiting_seconds")
    drift_ratio: float | None = field(name="drift_ratio")
    drift_windows: int = field(name="drift_windows")
    frequency_hertz: float | None = field(name="frequency_hertz")
    variant: str | None = field(name="variant")
    stale: bool = field(name="stale")


class HostCallJson(Struct, kw_only=True):
    """The totals of one host API."""

    workload: str = field(name="workload")
    level: str = field(name="level")
    api: str = field(name="api")
    calls: int = field(name="calls")
    seconds: float = field(name="seconds")


class RootJson(Struct, kw_only=True):
    """A watched directory. `problem` is empty if it can be read."""

    path: str = field(name="path")
    problem: str = field(name="problem")


class RunJson(Struct, kw_only=True):
    """The progress of one run."""

    path: str = field(name="path")
    source: str = field(name="source")
    workload: str = field(name="workload")
    state: str = field(name="state")
    read_bytes: int = field(name="read_bytes")
    backlog_bytes: int = field(name="backlog_bytes")
    kernels: int = field(name="kernels")
    changed: float = field(name="changed")
    problem: str = field(name="problem")
    account: Mapping[str, Any] | None = field(name="account")


class ProfilingWindowsJson(Struct, kw_only=True):
    """The profiling windows of one workload."""

    workload: str = field(name="workload")
    outcomes: Mapping[str, int] = field(name="outcomes")
    last_outcome: str | None = field(name="last_outcome")
    last_cause: str = field(name="last_cause")
    last_time: float | None = field(name="last_time")
    last_success_time: float | None = field(name="last_success_time")
    interval_seconds: float | None = field(name="interval_seconds")
    scheduled_time: float | None = field(name="scheduled_time")
    open_seconds: float = field(name="open_seconds")
    stall_seconds: float = field(name="stall_seconds")
    written_bytes: float = field(name="written_bytes")


class KernelJson(Struct, kw_only=True):
    """One kernel, merged over `devices`."""

    id: str = field(name="id")
    workload: str = field(name="workload")
    kernel: str = field(name="kernel")
    op_type: str = field(name="op_type")
    task_type: str = field(name="task_type")
    devices: list[str] = field(name="devices")
    calls: int = field(name="calls")
    seconds: float = field(name="seconds")
    share: float | None = field(name="share")
    latency_of: str = field(name="latency_of")
    avg_seconds: float | None = field(name="avg_seconds")
    p50_seconds: float | None = field(name="p50_seconds")
    p99_seconds: float | None = field(name="p99_seconds")
    max_seconds: float | None = field(name="max_seconds")
    window_avg_seconds: float | None = field(name="window_avg_seconds")
    window_p99_seconds: float | None = field(name="window_p99_seconds")
    slowdown_ratio: float | None = field(name="slowdown_ratio")
    slow_devices: list[str] = field(name="slow_devices")
    cube_utilization: float | None = field(name="cube_utilization")
    memory_bound: float | None = field(name="memory_bound")
    bound: str | None = field(name="bound")
    trend: list[float | None] = field(name="trend")
    drift_ratio: float | None = field(name="drift_ratio")
    role: str = field(name="role")
    drifted_devices: list[str] = field(name="drifted_devices")
    bound_level: str | None = field(name="bound_level")
    window_calls: int = field(name="window_calls")
    last_kernel_timestamp: float | None = field(name="last_kernel_timestamp")
    stale: bool = field(name="stale")


class SignatureJson(Struct, kw_only=True):
    """One combination of a kernel's tensor shapes."""

    signature: str | None = field(name="signature")
    inputs: list[str] = field(name="inputs")
    outputs: list[str] = field(name="outputs")
    blocks: int | None = field(name="blocks")
    calls: int = field(name="calls")
    seconds: float = field(name="seconds")
    typical_seconds: float = field(name="typical_seconds")
    baseline_seconds: float | None = field(name="baseline_seconds")
    slowdown_ratio: float | None = field(name="slowdown_ratio")
    reference_seconds: float | None = field(name="reference_seconds")
    drift_ratio: float | None = field(name="drift_ratio")


class CounterJson(Struct, kw_only=True):
    """One hardware counter, as a share or in bytes per second."""

    family: str = field(name="family")
    core: str = field(name="core")
    name: str = field(name="name")
    value: float = field(name="value")


class HistoryPointJson(Struct, kw_only=True):
    """One past window of a kernel or a device."""

    timestamp: float = field(name="timestamp")
    avg_seconds: float | None = field(name="avg_seconds")
    slowdown_ratio: float | None = field(name="slowdown_ratio")
    drift_ratio: float | None = field(name="drift_ratio")


class StatusResponse(Struct, kw_only=True):
    """The body of `/api/v1/status`."""

    version: str = field(name="version")
    host: str = field(name="host")
    simulated: bool = field(name="simulated")
    time: float = field(name="time")
    window_seconds: float = field(name="window_seconds")
    notice: NoticeJson | None = field(name="notice")
    findings: list[FindingJson] = field(name="findings")
    finding_count: int = field(name="finding_count")
    past_findings: list[FindingJson] = field(name="past_findings")
    advice: list[AdviceJson] = field(name="advice")
    devices: list[DeviceJson] = field(name="devices")
    host_calls: list[HostCallJson] = field(name="host_calls")
    roots: list[RootJson] = field(name="roots")
    runs: list[RunJson] = field(name="runs")
    run_count: int = field(name="run_count")
    incomplete_count: int = field(name="incomplete_count")
    windows: list[ProfilingWindowsJson] = field(name="windows")


class KernelListResponse(Struct, kw_only=True):
    """The body of `/api/v1/kernels`."""

    count: int = field(name="count")
    share_of: str = field(name="share_of")
    kernels: list[KernelJson] = field(name="kernels")


class KernelResponse(Struct, kw_only=True):
    """The body of `/api/v1/kernel`. The fields after `device` describe that device."""

    kernel: KernelJson = field(name="kernel")
    devices: list[KernelJson] = field(name="devices")
    device: str = field(name="device")
    raw_names: list[str] = field(name="raw_names")
    signatures: list[SignatureJson] = field(name="signatures")
    signature_count: int = field(name="signature_count")
    counters: list[CounterJson] = field(name="counters")
    bound_saturated: bool = field(name="bound_saturated")
    history: list[HistoryPointJson] = field(name="history")


class HistoryResponse(Struct, kw_only=True):
    """The body of `/api/v1/history`."""

    history: list[HistoryPointJson] = field(name="history")


class RowListResponse(Struct, kw_only=True):
    """The body of `/api/v1/collectives` and of each benchmark tool's route."""

    count: int = field(name="count")
    left_out: int | UnsetType = field(name="left_out", default=UNSET)
    rows: list[dict[str, Any]] = field(name="rows")
