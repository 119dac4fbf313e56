"""The aggregator's output: metric families, and the details that are too large to be series.

Times are in seconds. None means unknown, never 0. Window statistics are None once they are stale, except in
`Snapshot.include_stale_windows`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from proftail.aggregation.core.metric_family import MetricFamily
from proftail.aggregation.live.run_metadata import MetadataChange
lazy from proftail.aggregation.live.snapshot.device_snapshot import DeviceSnapshot


@dataclass(frozen=True)
class DeviceDetail:
    """The totals and window statistics of one workload and `device` label."""

    workload: str
    device: str
    run: dict[str, str]  # The labels of npu_run_info: chip, rank, versions and the owner.
    calls: int
    kernel_seconds: float
    compute_seconds: float
    communication_seconds: float
    idle_seconds: float
    steps: int
    step_seconds: float
    last_kernel_timestamp: float | None
    busy_ratio: float | None
    slowdown_ratio: float | None
    slow_windows: int  # Above 0: the device is slow now.
    baseline_coverage_ratio: float | None
    straggler_ratio: float | None
    straggler_windows: int  # Above 0: the device is a straggler now.
    idle_cause_seconds: dict[str, float]  # host, queued and unknown.
    inferred_steps: int  # The number of `steps` that had no marker.
    waiting_seconds: float  # The part of `kernel_seconds` in kernels that wait for peers.
    drift_ratio: float | None
    drift_windows: int
    frequency_hertz: float | None
    variant: str | None  # The chip variant.


@dataclass(frozen=True)
class Verdict:
    """One cause of a slowdown on one physical device. The kernel fields are empty for a whole device."""

    workload: str
    device: str
    kernel_id: str | None
    kernel: str
    op_type: str
    task_type: str
    against: str  # baseline, reference or peers.
    evidence: str  # same_shapes or same_step; or no_shapes or varying_work, which load can explain.
    ratio: float
    windows: int
    host: str  # As recorded: in a container, the pod's name.
    owner: dict[str, str]  # The named groups of `path_pattern`.
    before_seconds: float | None  # Of a typical call.
    after_seconds: float | None
    lost_ratio: float  # The share of profiled time, and so of a step, that the slowdown costs.
    changes: list[MetadataChange]
    compare: str | None  # The command that compares the last good run with this one.
    last_kernel_timestamp: float | None

    @property
    def is_firm(self) -> bool:
        return self.evidence.startswith("same_")

    @property
    def changed(self) -> str:
        return "; ".join(f"{what} {a} to {b}" for what, a, b in self.changes) or "nothing known"


@dataclass(frozen=True)
class WindowDetail:
    """One window of a kernel's or device's history. These windows do not overlap."""

    timestamp: float  # When its last kernel ended.
    avg_seconds: float | None  # None for a whole device.
    slowdown_ratio: float | None
    drift_ratio: float | None


@dataclass(frozen=True)
class HostCallDetail:
    workload: str
    level: str
    api: str
    calls: int
    seconds: float


@dataclass(frozen=True)
class CollectiveDetail:
    """The totals of one communication op in one group, on one device."""

    workload: str
    device: str
    op: str
    group: str
    group_name: str | None  # The framework's name for the group, such as `tp`.
    calls: int
    seconds: float
    payload_bytes: int | None


@dataclass(frozen=True)
class KernelDetail:
    """The totals and window statistics of one kernel series."""

    id: str  # The same on every device and after a restart.
    workload: str
    device: str
    kernel: str
    op_type: str
    task_type: str
    calls: int  # The totals, equal to the counters.
    seconds: float
    total_max_seconds: float | None  # The longest of those calls.
    window_calls: int
    window_seconds: float
    avg_seconds: float | None
    min_seconds: float | None
    max_seconds: float | None
    p50_seconds: float | None
    p99_seconds: float | None
    slowdown_ratio: float | None
    slow_windows: int  # Above 0: the kernel is slow now.
    cube_utilization: float | None
    memory_bound: float | None
    bound: str | None  # The unit that is nearest its limit: see `counters.find_bounding_units`.
    trend: list[float | None]  # Mean latency in the device's latest slots, oldest first.
    drift_ratio: float | None
    role: str  # The name of a `KernelRole`, in lower case.
    bound_level: str | None  # "at", "near" or "far": how close `bound` is to its limit.
    raw_names: Sequence[str]


@dataclass(frozen=True)
class SignatureDetail:
    """The window statistics of one signature of a kernel."""

    signature: str | None  # None if the signature is too cheap to be in the signature cache.
    inputs: list[str]  # Such as "FLOAT16[4096,1024]". Empty where the source has no shapes.
    outputs: list[str]
    blocks: int | None
    calls: int  # In the window.
    seconds: float
    typical_seconds: float  # Without the slowest and fastest tenth.
    baseline_seconds: float | None
    slowdown_ratio: float | None
    reference_seconds: float | None
    drift_ratio: float | None


@dataclass(frozen=True)
class CounterDetail:
    family: str  # As in `CounterKey`.
    core: str
    name: str
    value: float


@dataclass(frozen=True)
class DrillDown:
    """The signatures, hardware counters and history of one kernel series."""

    kernel: KernelDetail
    raw_names: list[str]  # A few of the names that the source gave.
    signature_count: int
    signatures: list[SignatureDetail]  # The costliest, in descending order.
    counters: list[CounterDetail]
    bound_saturated: bool  # False: no unit reaches its threshold, and `bound` comes nearest.
    history: list[WindowDetail]  # Oldest first. Only costly or slow kernels have earlier windows.


@dataclass(frozen=True)
class Snapshot:
    """The aggregator's output at `now`. It is immutable, so any thread may read it."""

    now: float
    window_seconds: float
    families: Sequence[MetricFamily]
    device_snapshots: Sequence[DeviceSnapshot]
    host_calls: Sequence[HostCallDetail]  # Costliest first.
    stale_snapshots: Sequence[DeviceSnapshot]  # The stale devices, with their last windows.

    def include_stale_windows(self) -> Snapshot:
        """Return a copy in which each stale device has its last window, for clients that show a value's age."""
        stale = {device_snapshot.identity: device_snapshot for device_snapshot in self.stale_snapshots}
        return replace(
            self, device_snapshots=[stale.get(current.identity, current) for current in self.device_snapshots]
        )

    def list_devices(self) -> list[DeviceDetail]:
        return [device_snapshot.get_summary() for device_snapshot in self.device_snapshots]

    def list_kernels(self) -> list[KernelDetail]:
        """Return every kernel series, costliest in the window first. Thousands take tens of milliseconds."""
        details = [kernel for device_snapshot in self.device_snapshots for kernel in device_snapshot.list_kernels()]
        return sorted(details, key=lambda kernel: (-kernel.window_seconds, -kernel.seconds))

    def list_collectives(self) -> list[CollectiveDetail]:
        return [collective for device_snapshot in self.device_snapshots for collective in device_snapshot.collectives]

    def list_verdicts(self) -> list[Verdict]:
        return [verdict for device_snapshot in self.device_snapshots for verdict in device_snapshot.list_verdicts()]

    def get_history(self, workload: str, device: str) -> list[WindowDetail]:
        """Return the windows of a whole device, oldest first."""
        return [w for s in self.device_snapshots if s.identity == (workload, device) for w in s.get_history()]

    def get_kernel_drill_down(self, workload: str, device: str, kernel_id: str) -> DrillDown | None:
        for device_snapshot in self.device_snapshots:
            if device_snapshot.identity == (workload, device):
                return device_snapshot.get_kernel_drill_down(kernel_id)
        return None
