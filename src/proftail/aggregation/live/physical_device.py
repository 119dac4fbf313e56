"""The state of one physical device in one job: its sliding window and the slowdowns detected in it.

The physical devices of successive pods share the series of one `device` label.
"""

from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct, field

from proftail.aggregation.core import counters, groupby
from proftail.aggregation.core.config import AggregatorOptions, RunOrigin
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.names import sanitize_label
from proftail.aggregation.core.regression import DEVICE_KEY
from proftail.aggregation.core.signatures import SIGNATURE_SKETCH
from proftail.aggregation.live.baseline_estimator import MIN_LATENCY_SHIFT
from proftail.aggregation.live.baseline_group import BaselineSample
from proftail.aggregation.live.baselines import BaselineGroupKey, BaselineRegistry
from proftail.aggregation.live.history import MAX_WINDOWS, WindowRecord
from proftail.aggregation.live.run_metadata import KernelMetadata, Provenance, RunMetadata, get_kernel_counters
from proftail.aggregation.live.signature_cache import SignatureCache
from proftail.aggregation.live.slow_windows import Slowdown, SlowdownTracker
from proftail.aggregation.live.window import SLOTS_PER_WINDOW, UNDATED, SlidingWindow, SlotCells, WindowSlot
from proftail.aggregation.live.window_statistics import BaselineComparison, WindowStatistics
from proftail.parsers.batch import END_OF_TIME, Batch
from proftail.parsers.roles import KernelRole

BASELINE, REFERENCE, PEERS = "baseline", "reference", "peers"
_MAX_RUNS = 16
_MAX_METADATA_KERNELS = 64


class DeviceIdentity(NamedTuple):
    """The fields that distinguish physical devices with the same device ID. An unknown field is empty."""

    host: str
    namespace: str
    job_id: str
    pod: str
    chip: str
    variant: str

    @classmethod
    def from_batch(cls, origin: RunOrigin, batch: Batch) -> DeviceIdentity:
        owner = (dict(origin.labels).get(name, "") for name in ("namespace", "job_id", "pod"))
        device = batch.device
        return cls(*map(sanitize_label, (device.hostname, *owner, device.chip, device.variant)))


class HostContext(NamedTuple):
    """The objects that all physical devices of a host share."""

    options: AggregatorOptions
    baselines: BaselineRegistry
    signature_cache: SignatureCache


class PhysicalDevice(Struct, dict=True, eq=False):
    """One physical device's window, compared with its baseline, its reference and its peers."""

    identity: DeviceIdentity = field(name="place")
    window: SlidingWindow = field(name="window", default_factory=SlidingWindow)
    slowdown_trackers: dict[str, SlowdownTracker] = field(
        name="streaks", default_factory=lambda: {against: SlowdownTracker() for against in (BASELINE, REFERENCE, PEERS)}
    )
    history: list[WindowRecord] = field(name="history", default_factory=list)  # Copy-on-write.
    runs: dict[str, RunMetadata] = field(name="runs", default_factory=dict)
    # The run with the newest executions, regardless of read order.
    run_id: str = field(name="run_id", default="")
    first_ns: int = field(name="first_ns", default=END_OF_TIME)  # The end time of the oldest execution.
    last_ns: int = field(name="last_ns", default=0)
    hertz: float = field(name="hertz", default=0.0)  # The core frequency of the newest run that recorded one.
    # One slot of executions that are older than the window.
    late_cells: SlotCells = field(name="late", default_factory=SlotCells)
    late_slot: int = field(name="late_slot", default=UNDATED)
    late_run_id: str = field(name="late_run_id", default="")

    def attach_context(self, workload: str, context: HostContext) -> Self:
        """Set the attributes that are not stored. Call this before any other method."""
        identity, options = self.identity, context.options
        self.group_key = BaselineGroupKey(workload, identity.chip, identity.variant)
        # Equal for physical devices that are compared with each other.
        self.job_key = identity.namespace, identity.job_id, "" if identity.job_id else workload, identity.chip
        self._context = context
        self._thresholds = {
            BASELINE: (options.kernel_slow_ratio, options.device_slow_ratio),
            REFERENCE: (options.drift_ratio, options.drift_ratio),
            PEERS: (options.straggler_ratio, options.straggler_ratio),
        }
        self._statistics: WindowStatistics | None = None
        self._comparisons: dict[str, BaselineComparison] = {}
        stored_window, self.window = self.window, self.window.apply_options(options)
        if self.window is not stored_window:  # The slot length changed, so slot indices must be recomputed.
            self.history = [record._replace(slot=record.end_ns // self.window.slot_ns) for record in self.history]
            self._reset_slot_state()
        return self

    @property
    def metadata(self) -> RunMetadata:
        return self.runs.get(self.run_id, RunMetadata())

    def is_successor_of(self, other: PhysicalDevice) -> bool:
        """Return whether this device began only after `other` had ended, as a restarted pod does."""
        return other is not self and other.last_ns < self.first_ns < END_OF_TIME

    def inherit_state(self, predecessor: PhysicalDevice) -> None:
        """Continue the history and slowdowns of `predecessor`, so that a job restart does not reset them."""
        predecessor.record_verdicts()
        self.window.inherit_state(predecessor.window)
        self.history = predecessor.history
        for against, tracker in self.slowdown_trackers.items():
            tracker.recorded = predecessor.slowdown_trackers[against].recorded

    def update_run_metadata(self, origin: RunOrigin, batch: Batch, end_ns: int) -> RunMetadata:
        """Update and return the run's metadata. `end_ns` is the end of the batch's last timestamped execution, or 0."""
        run_id = origin.run_id
        metadata = self.runs[run_id] = self.runs.pop(run_id, RunMetadata()).merge_batch(origin, batch)
        if (end_ns, run_id) > (self.last_ns, self.run_id):
            self.run_id = run_id
        if run_id == self.run_id:
            self.hertz = metadata.hertz or self.hertz
        if len(self.runs) > _MAX_RUNS:
            referenced_run_ids = self.window.get_run_ids() | {run_id, self.run_id, self.late_run_id}
            del self.runs[next(old_run_id for old_run_id in self.runs if old_run_id not in referenced_run_ids)]
        return metadata

    def get_statistics(self) -> WindowStatistics:
        """Return the window's statistics. The object is cached until the window changes."""
        if self._statistics is None:
            self._statistics = WindowStatistics(self.window.get_contents())
        return self._statistics

    def invalidate_caches(self) -> None:
        self._statistics, self._comparisons = None, {}

    def get_comparison(self, against: str) -> BaselineComparison:
        """Return the window's comparison with the baseline or reference. It is cached until either side changes."""
        group = self._context.baselines.get_group(self.group_key)
        expected = group.baseline if against == BASELINE else group.reference
        if against not in self._comparisons or self._comparisons[against].expected is not expected:
            self._comparisons[against] = BaselineComparison(
                self.get_statistics(), expected, self._context.signature_cache.entries
            )
        return self._comparisons[against]

    def compute_slowdowns(self, against: str, ratios: GroupedSums | None = None) -> dict[int, Slowdown]:
        """Return the slowdowns in the current window by kernel key. `ratios` is required if `against` is PEERS."""
        total_ns = max(self.window.get_busy_ns()[1], self.get_statistics().time_ns)
        ratios = self.get_comparison(against).ratios if ratios is None else ratios
        return self.slowdown_trackers[against].compute_slowdowns(
            ratios, self.window, total_ns, self._thresholds[against]
        )

    def record_verdicts(self) -> None:
        """Store the current slowdowns and the history record before the window advances. This is idempotent."""
        for against in (BASELINE, REFERENCE):
            self.slowdown_trackers[against].recorded = self.compute_slowdowns(against)
        last_overlapping_slot = self.history[-1].slot + SLOTS_PER_WINDOW if self.history else UNDATED
        if self.window.newest_slot > last_overlapping_slot and self.get_statistics().time_ns:
            slowdowns = self.slowdown_trackers[BASELINE].recorded | self.slowdown_trackers[REFERENCE].recorded
            comparisons = self.get_comparison(BASELINE), self.get_comparison(REFERENCE)
            record = WindowRecord.from_comparisons(self.window.newest_slot, self.last_ns, *comparisons, slowdowns)
            self.history = [*self.history, record][-MAX_WINDOWS:]

    def advance_window(self, slot: int) -> list[BaselineSample]:
        """Record the verdicts, advance the window to `slot`, and return the samples of the evicted slots."""
        self.record_verdicts()
        samples = self.take_samples(before=slot - SLOTS_PER_WINDOW)
        self.window.advance_to(slot)
        self.invalidate_caches()
        return samples

    def take_samples(self, before: int) -> list[BaselineSample]:
        """Return the baseline samples of the window's slots with an index below `before`, each only once."""
        if not (slots := self.window.take_unsampled_slots(before)):
            return []
        comparison = self.get_comparison(BASELINE)
        if comparison.replaced_signatures:
            self._context.baselines.get_writable_group(self.group_key).migrate_signatures(
                comparison.replaced_signatures
            )
        slow_kernels = set(comparison.ratios["key"][comparison.ratios["ratio"] > 1 + MIN_LATENCY_SHIFT].tolist())
        return [self._build_sample(slot_index, slot, slow_kernels) for slot_index, slot in slots]

    def take_late_samples(self) -> list[BaselineSample]:
        """Return the baseline sample of the executions that were older than the window, if any, and clear them."""
        if not self.late_cells.row_count:
            return []
        slot = WindowSlot()
        slot.cells, slot.run_id, self.late_cells = self.late_cells, self.late_run_id, SlotCells()
        return [self._build_sample(self.late_slot, slot, None)]

    def _build_sample(self, slot_index: int, slot: WindowSlot, slow_kernels: set[int] | None) -> BaselineSample:
        """Return `slot` as a baseline sample, without waiting kernels and with the metadata of the costliest
        kernels.
        """
        cells, seconds = slot.cells.get_total(), self.window.slot_ns / 1e9
        keys, starts, group_index = SIGNATURE_SKETCH.find_groups(cells)
        costliest = np.argsort(-np.bincount(group_index, cells["time"]))[: 8 * _MAX_METADATA_KERNELS]
        top_signatures: dict[int, int] = {}
        kernel_keys = cells["kernel"][starts[costliest]].tolist()
        for kernel, signature in zip(kernel_keys, keys[costliest].tolist(), strict=True):
            if len(top_signatures) < _MAX_METADATA_KERNELS:
                top_signatures.setdefault(kernel, signature)
        sums = slot.counters.get_total()
        counter_values = get_kernel_counters(sums["key"], counters.compute_counter_values(sums), list(top_signatures))
        kernels = {DEVICE_KEY: KernelMetadata(slot.run_id)} | {
            kernel: KernelMetadata(slot.run_id, top_signature, counter_values.get(kernel, {}))
            for kernel, top_signature in top_signatures.items()
        }
        provenance = Provenance(kernels, {slot.run_id: self.runs.get(slot.run_id, RunMetadata())})
        cells = groupby.select_rows(cells, cells["role"] != KernelRole.WAITING)
        return BaselineSample(cells, slot_index * seconds, seconds, provenance, slow_kernels)

    def clear_verdicts(self, kernels: list[int] | None) -> None:
        """Clear the slowdowns of `kernels`, or all if None. The window's calls of `kernels` are not sampled."""
        for against in (BASELINE, REFERENCE):
            tracker = self.slowdown_trackers[against]
            remaining_keys = tracker.recorded.keys() - {DEVICE_KEY, *kernels} if kernels else set()
            tracker.recorded = {key: tracker.recorded[key] for key in remaining_keys}
        if kernels:
            self.window.remove_signatures(np.array(kernels, np.uint64))
        self.invalidate_caches()

    def rewind_clock(self, now: float) -> None:
        """Reset a window that lies in the future, because no new execution could enter it."""
        gaps, self.window = self.window.gaps, SlidingWindow().apply_options(self._context.options)
        self.window.gaps, self.window.last_arrival_time = gaps, now
        self.first_ns, self.last_ns = END_OF_TIME, 0
        self.history = [record for record in self.history if record.end_ns <= now * 1e9]
        self._reset_slot_state()

    def _reset_slot_state(self) -> None:
        self.late_cells = SlotCells()
        for tracker in self.slowdown_trackers.values():
            tracker.recorded = {}
        self.invalidate_caches()
