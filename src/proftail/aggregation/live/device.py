"""The state of one workload under one `device` label."""

from typing import Self

from msgspec import Struct, field

from proftail.aggregation.core import groupby
from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.device_run import FinalizedOutput
from proftail.aggregation.core.device_totals import DeviceTimeTotals
from proftail.aggregation.core.names import OTHER, sanitize_label
from proftail.aggregation.core.signatures import SignatureCells
from proftail.aggregation.live.baseline_group import BaselineSample
from proftail.aggregation.live.device_labels import MAX_OWNERS, DeviceOwner
from proftail.aggregation.live.kernel_series import KernelSeries
from proftail.aggregation.live.physical_device import DeviceIdentity, HostContext, PhysicalDevice
from proftail.aggregation.live.series_table import BoundedSeriesTable
from proftail.aggregation.live.window import SLOTS_PER_WINDOW, UNDATED, SlidingWindow
from proftail.parsers.batch import END_OF_TIME, Batch

OVERFLOW_COLLECTIVE = (OTHER, OTHER)
MAX_GROUPS = 16
MAX_PHYSICAL_DEVICES = 24  # A host has up to 16 devices, and some of their pods may just have been replaced.


class DeviceState(Struct, dict=True, eq=False):
    """The counters of one workload and `device` label, and the physical devices that share that label."""

    created_at: float = field(name="created")
    kernels: KernelSeries = field(name="kernels", default_factory=KernelSeries)
    totals: DeviceTimeTotals = field(name="totals", default_factory=DeviceTimeTotals)
    # Calls, nanoseconds and bytes, by op and group.
    collectives: BoundedSeriesTable[int] = field(name="collectives", default_factory=BoundedSeriesTable)
    # Framework names by communication group, such as `tp`. Copy-on-write.
    group_names: dict[str, str] = field(name="group_names", default_factory=dict)
    physical_devices: list[PhysicalDevice] = field(
        name="cards", default_factory=list
    )  # Oldest first. Not empty after the first batch.
    last_kernel_ns: int = field(name="last_kernel_ns", default=0)
    sample_from_ns: int = field(name="learn_from_ns", default=0)
    # In order of admission. An owner outlasts its stale physical device. Copy-on-write.
    owners: list[DeviceOwner] = field(name="owners", default_factory=list)

    def attach_context(self, workload: str, device: str, context: HostContext) -> Self:
        """Set the attributes that are not stored. Call this before any other method."""
        self.workload = workload
        self.device = device
        self._context = context
        for physical_device in self.physical_devices:
            physical_device.attach_context(workload, context)
        return self

    @property
    def newest_device(self) -> PhysicalDevice:
        """The physical device with the newest executions."""
        return max(self.physical_devices, key=lambda physical_device: (physical_device.last_ns, physical_device.run_id))

    @property
    def window(self) -> SlidingWindow:
        """The window that becomes stale last."""
        windows = (physical_device.window for physical_device in self.physical_devices)
        return max(windows, key=lambda window: window.last_arrival_time + window.retention_seconds)

    def get_current_devices(self) -> list[PhysicalDevice]:
        """Return the physical devices that have no successor."""
        return [
            physical_device
            for physical_device in self.physical_devices
            if not any(c.is_successor_of(physical_device) for c in self.physical_devices)
        ]

    def find_by_run(self, run_id: str) -> PhysicalDevice | None:
        return next(
            (physical_device for physical_device in self.physical_devices if run_id in physical_device.runs), None
        )

    def find_by_identity(self, identity: DeviceIdentity, run_id: str) -> PhysicalDevice | None:
        """Return the physical device with `identity`. A run that began before its host was known keeps its device."""
        for physical_device in self.physical_devices:
            is_same_run = run_id in physical_device.runs and physical_device.identity == identity._replace(
                host="", variant=""
            )
            if is_same_run or physical_device.identity == identity:
                return physical_device
        return None

    def add_physical_device(self, identity: DeviceIdentity, predecessor: PhysicalDevice | None) -> PhysicalDevice:
        """Add and return a physical device that inherits the state of `predecessor`. Evict the least recently active
        one at `MAX_PHYSICAL_DEVICES`.
        """
        physical_device = PhysicalDevice(identity).attach_context(self.workload, self._context)
        if predecessor:
            physical_device.inherit_state(predecessor)
        if len(self.physical_devices) == MAX_PHYSICAL_DEVICES:
            self._remove_device(min(self.physical_devices, key=lambda candidate: candidate.last_ns))
        self.physical_devices.append(physical_device)
        return physical_device

    def update_owner(self, owner: DeviceOwner) -> None:
        """Add or replace the entry of `owner`. Past `MAX_OWNERS`, remove the owner with the oldest executions."""
        owners = {known.identity: known for known in (*self.owners, owner)}
        if len(owners) > MAX_OWNERS:
            del owners[min(self.owners, key=lambda known: known.last_ns).identity]
        self.owners = list(owners.values())

    def remove_owner(self, owner: DeviceOwner, identity: DeviceIdentity) -> None:
        """Remove `owner`, which now has another label, and its device with `identity`. Counters keep their totals."""
        self.owners = [known for known in self.owners if known.identity != owner.identity]
        if len(self.physical_devices) > 1 and (physical_device := self.find_by_identity(identity, owner.run_id)):
            self._remove_device(physical_device)

    def remove_stale_devices(self, now: float) -> None:
        """Remove the stale physical devices except the newest, whose state a successor may inherit."""
        for physical_device in [
            c for c in self.physical_devices if c is not self.newest_device and not c.window.is_fresh(now)
        ]:
            self._remove_device(physical_device)

    def _remove_device(self, physical_device: PhysicalDevice) -> None:
        """Remove `physical_device`, first adding all of its remaining samples to the baselines."""
        self.add_samples(
            physical_device, physical_device.take_late_samples() + physical_device.take_samples(before=END_OF_TIME)
        )
        self.physical_devices.remove(physical_device)

    def get_estimator_key(self, physical_device: PhysicalDevice) -> str:
        """Return the key of the device's baseline estimator. A successor continues its predecessor's estimator."""
        current = self.get_current_devices()
        index = current.index(physical_device) if physical_device in current else 0
        return f"{self.device}/{index}" if index else self.device

    def update_run_metadata(
        self, physical_device: PhysicalDevice, origin: RunOrigin, batch: Batch, end_ns: int = 0
    ) -> None:
        """Record the batch's group names and run metadata, and update the baselines that cite the run."""
        if batch.device.group_names:
            batch_names = {sanitize_label(group): sanitize_label(name) for group, name in batch.device.group_names}
            names, in_use = self.group_names | batch_names, self.get_groups()
            sorted_groups = sorted(names, key=lambda group: (group not in in_use, group not in batch_names))
            self.group_names = {group: names[group] for group in sorted_groups[: 4 * MAX_GROUPS]}
        old_metadata = physical_device.runs.get(origin.run_id)
        metadata = physical_device.update_run_metadata(origin, batch, end_ns)
        if old_metadata and metadata != old_metadata:
            self._context.baselines.get_group(physical_device.group_key).update_run_metadata(
                self.get_estimator_key(physical_device), origin.run_id, metadata
            )

    def advance_window(self, physical_device: PhysicalDevice, slot: int) -> None:
        """Advance the window of `physical_device` to `slot`, and add the evicted slots to the baseline."""
        newest_slot = max(candidate.window.newest_slot for candidate in self.physical_devices)
        if UNDATED < newest_slot < slot:  # Costs halve with each window and with each pause.
            self.kernels.decay_costs(0.5 ** min((slot - newest_slot) / SLOTS_PER_WINDOW, 1))
        self.add_samples(physical_device, physical_device.take_late_samples())
        self.add_samples(physical_device, physical_device.advance_window(slot))

    def get_late_cells(self, physical_device: PhysicalDevice, slot: int, run_id: str) -> SignatureCells:
        """Return the cells for executions older than the window. They are sampled one whole slot at a time."""
        if slot != physical_device.late_slot:
            self.add_samples(physical_device, physical_device.take_late_samples())
        physical_device.late_slot, physical_device.late_run_id = slot, run_id
        return physical_device.late_cells

    def add_samples(self, physical_device: PhysicalDevice, samples: list[BaselineSample]) -> None:
        """Add the non-empty `samples` that start at or after `sample_from_ns` to the baseline of `physical_device`."""
        for sample in samples:
            if groupby.count_rows(sample.cells) and sample.start_time >= self.sample_from_ns / 1e9 - 1e-3:
                names = self.kernels.names | self.kernels.overflow_names
                self._context.baselines.add_sample(
                    physical_device.group_key, self.get_estimator_key(physical_device), sample, names
                )

    def restart_estimation(self, kernels: list[int] | None) -> None:
        """Clear the slowdowns of `kernels`, or all if None, and estimate their baselines from later executions only."""
        for physical_device in self.physical_devices:
            physical_device.clear_verdicts(kernels)
        if kernels is None:
            newest_slot = max(physical_device.window.newest_slot for physical_device in self.physical_devices)
            self.sample_from_ns = (newest_slot + 1) * self.window.slot_ns

    def rewind_clock(self, now: float, latest_ns: int) -> bool:
        """Reset the windows that end after `latest_ns`, following a backward clock step. Return whether any did."""
        future_devices = [
            physical_device for physical_device in self.physical_devices if physical_device.last_ns > latest_ns
        ]
        for physical_device in future_devices:
            physical_device.rewind_clock(now)
        if future_devices:
            self.created_at = min(self.created_at, now)
            self.last_kernel_ns = max(physical_device.last_ns for physical_device in self.physical_devices)
            self.sample_from_ns = min(self.sample_from_ns, int(now * 1e9))
        return bool(future_devices)

    def add_time(self, run_id: str, finalized: FinalizedOutput) -> None:
        """Add the `finalized` steps and intervals to the totals, and the intervals to the window of the run's physical
        device.
        """
        self.totals.count_steps(finalized.steps)
        self.totals.add_intervals(finalized.intervals)
        for interval in finalized.intervals:
            (self.find_by_run(run_id) or self.newest_device).window.add_time(interval)

    def can_admit_group(self, group: str) -> bool:
        return len(self.get_groups() | {group}) <= MAX_GROUPS

    def get_groups(self) -> set[str]:
        return {group for _, group in self.collectives.rows} - {OTHER}
