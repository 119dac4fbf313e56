"""Aggregates parser output into the daemon's live state, and builds snapshots of that state."""

from pathlib import PurePath
from typing import Any

import numpy as np
from msgspec import Struct, field

from proftail.aggregation.core import groupby
from proftail.aggregation.core.config import AggregatorOptions, RunOrigin
from proftail.aggregation.core.device_run import DeviceRun
from proftail.aggregation.core.names import OTHER, KernelNameNormalizer, sanitize_label
from proftail.aggregation.core.regression import DEVICE_KEY
from proftail.aggregation.live.benchmark_series import BenchmarkSeries
from proftail.aggregation.live.device import DeviceState
from proftail.aggregation.live.device_labels import DeviceOwner, choose_label
from proftail.aggregation.live.ingestion import CLOCK_TOLERANCE_SECONDS, BatchIngestor, add_late_counters, get_end_times
from proftail.aggregation.live.physical_device import BASELINE, REFERENCE, DeviceIdentity
from proftail.aggregation.live.series_registry import SeriesRegistry
from proftail.aggregation.live.snapshot.model import Snapshot
from proftail.aggregation.live.snapshot.snapshot_builder import SnapshotBuilder
from proftail.aggregation.live.window import MIN_RETENTION_SECONDS
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import END_OF_TIME, Batch
from proftail.parsers.sessions import parse_worker_name
from proftail.parsers.state import State, decode_state, encode_state

MAX_ENDED_ANALYZERS = 64


class AggregatorState(Struct):
    """The root of the stored state. Each field's `name` is its stored key, which only a migration may change."""

    registry: SeriesRegistry = field(name="host")
    results: BenchmarkSeries = field(name="results")
    snapshot_builder: SnapshotBuilder = field(name="publisher")
    # By run ID and device ID: a saved run analyzer, and the workload and device label that its time counts under.
    analyzers: dict[tuple[str, int], tuple[State, str, str]] = field(name="timelines")
    ended_analyzers: dict[tuple[str, int], tuple[State, str, str]] = field(name="ended_timelines")


class Aggregator:
    """The daemon's live metrics. It is not thread-safe. Each `now` parameter is a Unix time in seconds.

    Within the series limit, counters and window statistics depend neither on batch boundaries nor on the order of runs
    and devices.
    """

    def __init__(self, options: AggregatorOptions) -> None:
        self._options = options
        self._revision = 0  # Every method that can change the state increments it.
        self._normalizer = KernelNameNormalizer(options.rewrites, options.roles)
        self._registry = SeriesRegistry().apply_options(options)
        self._results = BenchmarkSeries().set_series_limit(options.max_series)
        self._snapshot_builder = SnapshotBuilder().attach_series(self._registry, self._results)
        # By run ID and device ID: the analyzer, and the workload and device label that its time counts under.
        self._analyzers: dict[tuple[str, int], tuple[DeviceRun, str, str]] = {}
        # A run may resume after `end_run`, and its time then continues where it stopped. Oldest first.
        self._ended_analyzers: dict[tuple[str, int], tuple[DeviceRun, str, str]] = {}

    @property
    def series_epoch(self) -> int:
        """A counter of the events that a replay might not repeat: a series is removed, or a limit is reached.

        While it is unchanged, replaying the same input from a saved state gives every counter the same final value,
        provided that `expire_series` is not called until the replay has caught up.
        """
        return self._registry.epoch

    def add_output(self, origin: RunOrigin, output: ParserOutput, now: float, is_out_of_order: bool = False) -> None:
        """Count the `output` that a parser has decoded from the run `origin`.

        `is_out_of_order` means that its rows may precede the horizons of earlier batches.
        """
        self._revision += 1
        workload = sanitize_label(origin.workload)
        self._handle_clock_step(now)
        self._results.add_results(origin, output.results, now)
        for late_counters in output.late_counters:
            device = self._find_device(origin, workload, late_counters.device.id)
            if device and (physical_device := device.find_by_run(origin.run_id)):
                add_late_counters(
                    device, physical_device, late_counters, self._normalizer.normalize_batch(late_counters), now
                )
        for batch in output.batches:
            self._add_batch(origin, workload, batch, now, is_out_of_order)
        if self._registry.signature_cache.is_over_capacity:
            profiles = (c.get_statistics().profile for d in self._registry.devices.values() for c in d.physical_devices)
            times = groupby.merge_tables({"key": profile["key"], "time": profile["time"]} for profile in profiles)
            self._registry.signature_cache.keep_costliest(times)
        self._sample_idle_devices()
        for calls in output.host_calls:
            if self._registry.host_calls.add_calls(workload, calls.sums, self._registry.budget.host_calls, now):
                self._registry.record_overflow()

    def has_results(self, run_id: str) -> bool:
        """Return whether the run has benchmark results. If so, `add_output` with an empty output updates their file."""
        return run_id in self._results.files

    def count_late_rows(self, run_id: str, batch: Batch, is_out_of_order: bool) -> int:
        """Return the number of executions in `batch`, which has not been added, that would change finalized time."""
        key = run_id, batch.device.id
        entry = self._analyzers.get(key) or self._ended_analyzers.get(key)
        return entry[0].count_late_rows(batch, is_out_of_order) if entry else 0

    def end_run(self, run_id: str) -> None:
        """Finalize the run's time split and free its memory. More batches may still follow."""
        self._revision += 1
        for key in [key for key in self._analyzers if key[0] == run_id]:
            analyzer, workload, device_label = self._ended_analyzers[key] = self._analyzers.pop(key)
            if device := self._registry.devices.get((workload, device_label)):
                device.add_time(run_id, analyzer.flush_pending())
                if physical_device := device.find_by_run(run_id):
                    device.add_samples(physical_device, physical_device.take_late_samples())
        self._ended_analyzers = dict(list(self._ended_analyzers.items())[-MAX_ENDED_ANALYZERS:])
        self._sample_idle_devices()

    def remove_run(self, run_id: str) -> None:
        """End a run whose files were deleted, and remove its benchmark results. Counters keep their totals."""
        self.end_run(run_id)
        self._results.remove_run(run_id)

    def expire_series(self, now: float) -> bool:
        """Expire idle series, and replace cheap kernel series with costly overflow kernels.

        No other method removes a kernel's counters. Return whether anything changed.
        """
        self._revision += 1
        rewound = self._handle_clock_step(now)
        expired = self._registry.expire_series(now)
        replaced = self._registry.replace_cheap_kernels(now)
        devices = self._registry.devices
        self._analyzers = {key: t for key, t in self._analyzers.items() if t[1:] in devices}
        return rewound or expired or replaced

    def accept_baselines(self, workload: str | None = None, kernel: str | None = None) -> None:
        """Discard the baselines and references of `workload` or `kernel`, so that they are estimated again.

        The current window is excluded from the new estimate, since its executions may predate the accepted change. Like
        the methods below, this raises LookupError for an unknown `workload` or `kernel`.
        """
        self._revision += 1
        keys, groups = self._find_kernel_keys(workload, kernel), self._registry.baselines.groups
        for key in [key for key in groups if workload in (None, key.workload)]:
            if keys is None:
                del groups[key]
            else:
                groups[key].remove_kernels(np.array(keys, np.uint64))
        for device in self._registry.devices.values():
            if workload in (None, device.workload):
                device.restart_estimation(keys)

    def list_baselines(self, workload: str | None = None, kernel: str | None = None) -> list[dict[str, Any]]:
        """Return the references that match `workload` and `kernel`, after validating both."""
        self._find_kernel_keys(workload, kernel)
        from proftail.aggregation.live import reference_io

        return reference_io.list_references(self._registry.baselines, workload, kernel)

    def export_baselines(self, workload: str | None = None, kernel: str | None = None) -> dict[str, Any]:
        """Return the references of `workload` and `kernel` as a JSON-compatible document."""
        self._find_kernel_keys(workload, kernel)
        from proftail.aggregation.live import reference_io as references

        return references.export_references(self._registry.baselines, workload, kernel)

    def import_baselines(self, document: object, workload: str | None = None, kernel: str | None = None) -> int:
        """Replace the references of the kernels in `document`, and return their number of signatures.

        Raises ValueError, and changes nothing, if `document` is not a valid export.
        """
        from proftail.aggregation.live import reference_io as references

        self._revision += 1
        return references.import_references(self._registry.baselines, document, workload, kernel)

    def get_cited_run_paths(self) -> set[str]:
        """Return the paths of each device's latest, last good and reference run, and those that its verdicts cite."""
        paths = set()
        for device in self._registry.devices.values():
            for physical_device in device.physical_devices:
                group = self._registry.baselines.get_group(physical_device.group_key)
                healthy = group.get_healthy_provenance(device.get_estimator_key(physical_device))
                paths.add(physical_device.metadata.path)
                for against, provenance in ((BASELINE, healthy), (REFERENCE, group.reference_provenance)):
                    # The recorded slowdowns were evaluated with the daemon's thresholds, which `prune` does not know.
                    slow_kernels = (
                        *physical_device.slowdown_trackers[against].recorded,
                        *physical_device.compute_slowdowns(against),
                    )
                    paths.update(provenance.get_metadata(kernel)[0].path for kernel in (DEVICE_KEY, *slow_kernels))
        return paths - {""}

    def build_snapshot(self, now: float, other_series: int = 0) -> Snapshot:
        """Return the snapshot at `now`. `other_series` counts series published elsewhere; it reduces the gauge
        budget.
        """
        return self._snapshot_builder.build_snapshot(now, other_series, self._revision)

    def _find_kernel_keys(self, workload: str | None, kernel: str | None) -> list[int] | None:
        """Return the keys of `kernel`, or None for all kernels. Raises LookupError if either name is unknown."""
        names = [(key.workload, group.names) for key, group in self._registry.baselines.groups.items()]
        names += [(device.workload, device.kernels.names) for device in self._registry.devices.values()]
        selected_names = [kernel_names for owner, kernel_names in names if workload in (None, owner)]
        if workload is not None and not selected_names:
            workload_names = ", ".join(sorted({owner for owner, _ in names})) or "none yet"
            raise LookupError(f"there is no workload {workload!r}; known are: {workload_names}")
        keys = {key for kernel_names in selected_names for key, name in kernel_names.items() if name.kernel == kernel}
        if kernel is not None and not keys:
            raise LookupError(f"there is no kernel {kernel!r} in {workload or 'any workload'}")
        return sorted(keys) or None

    def _handle_clock_step(self, now: float) -> bool:
        """Rewind devices after a backward clock step. A step within the time that gauges are retained is ignored."""
        return self._registry.rewind_clock(self._registry.devices.values(), now, MIN_RETENTION_SECONDS)

    def _sample_idle_devices(self) -> None:
        self._registry.sample_idle_devices({run_id for run_id, _ in self._analyzers})

    def _find_device(self, origin: RunOrigin, workload: str, device_id: int) -> DeviceState | None:
        """Return the state under which the run's executions on `device_id` are counted, if there is one."""
        key = origin.run_id, device_id
        entry = self._analyzers.get(key) or self._ended_analyzers.get(key)
        return self._registry.devices.get(entry[1:] if entry else (workload, str(device_id)))

    def _get_or_create_device(self, origin: RunOrigin, workload: str, batch: Batch, now: float) -> DeviceState:
        """Return the state under which `batch` counts, and record its owner there."""
        devices, end_ns = self._registry.devices, get_end_times(batch, now)
        identity = DeviceIdentity.from_batch(origin, batch)
        host = identity.host or sanitize_label(parse_worker_name(PurePath(origin.path)))
        owner = DeviceOwner(
            (host, identity.namespace, identity.job_id, identity.pod),
            origin.run_id,
            int(end_ns.min(initial=END_OF_TIME, where=end_ns > 0)),
            int(end_ns.max(initial=0)),
        )
        owners_by_label = {device.device: device.owners for device in devices.values() if device.workload == workload}
        label, previous_label, owner = choose_label(
            batch.device.id, owner, owners_by_label, {run_id for run_id, _ in self._analyzers}
        )
        if previous_label and previous_label != label:
            devices[workload, previous_label].remove_owner(owner, identity)
        device = self._registry.get_or_create_device((workload, label), now)
        if device.device not in (str(batch.device.id), previous_label, OTHER):
            self._registry.epoch += 1  # The read order decided the label, and a replay may differ.
        device.update_owner(owner)
        return device

    def _add_batch(self, origin: RunOrigin, workload: str, batch: Batch, now: float, is_out_of_order: bool) -> None:
        """Add `batch` to its device's counters, window and time breakdown, creating the device unless the batch is
        empty.
        """
        key = origin.run_id, batch.device.id
        entry = self._analyzers.get(key)
        named_ops = self._normalizer.normalize_batch(batch)
        if not len(batch.op):  # An empty batch has only a new horizon, or metadata that is written at stop.
            if device := self._find_device(origin, workload, batch.device.id):
                if physical_device := device.find_by_run(origin.run_id):
                    device.update_run_metadata(physical_device, origin, batch)
                if entry:
                    device.add_time(origin.run_id, entry[0].add_batch(batch, named_ops))
            return
        device = self._get_or_create_device(origin, workload, batch, now)
        self._registry.rewind_clock([device], now, CLOCK_TOLERANCE_SECONDS)
        try:
            ingestor = BatchIngestor(self._registry, device, origin, batch, named_ops, now)
            ingestor.ingest_batch()
        finally:
            # Ingestion failed, and a state without physical devices would make every scrape fail.
            if not device.physical_devices:
                del self._registry.devices[device.workload, device.device]
        entry = entry or self._ended_analyzers.pop(key, None)
        analyzer = entry[0] if entry else DeviceRun(self._options.step_kernel)
        self._analyzers[key] = analyzer, device.workload, device.device
        device.add_time(origin.run_id, analyzer.add_batch(batch, named_ops, ingestor.latest_ns, is_out_of_order))

    def save_state(self) -> State:
        """Return the state. It shares arrays with the aggregator, so encode it before the next call."""
        analyzers = (
            {key: (run.save_state(), workload, device) for key, (run, workload, device) in entries.items()}
            for entries in (self._analyzers, self._ended_analyzers)
        )
        self._results.trim_records()
        state: State = encode_state(AggregatorState(self._registry, self._results, self._snapshot_builder, *analyzers))
        return state

    def restore_state(self, state: State) -> None:
        """Load the result of `save_state` into a new aggregator. Raises `msgspec.ValidationError` for other data."""
        stored = decode_state(state, AggregatorState)
        self._registry = stored.registry.apply_options(self._options)
        self._results = stored.results.set_series_limit(self._options.max_series)
        self._snapshot_builder = stored.snapshot_builder.attach_series(self._registry, self._results)
        for analyzers, entries in (
            (self._analyzers, stored.analyzers),
            (self._ended_analyzers, stored.ended_analyzers),
        ):
            for key, (saved, workload, device_label) in entries.items():
                if (workload, device_label) in self._registry.devices:
                    analyzers[key] = DeviceRun(self._options.step_kernel), workload, device_label
                    analyzers[key][0].restore_state(saved)
