"""Each device's totals over all of the input: its time breakdown, steps and straggler ratio."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import reduce
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core import signatures
from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.device_totals import CallTotal, DeviceTimeTotals
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.regression import Evidence
from proftail.aggregation.core.run_analyzer import AnalyzedBatch, DeviceAnalysis, StepRow
from proftail.aggregation.core.timeline import TimeBreakdown
from proftail.aggregation.live.stragglers import compare_with_peers, is_compatible_variant
from proftail.aggregation.offline.step_filter import StepsByDevice
from proftail.common.arrays import sum_by_group
from proftail.parsers.batch import END_OF_TIME, Batch, DeviceInfo, ExecutionKind
from proftail.parsers.sessions import parse_worker_name

_MAX_CELLS = 16_384  # Per device. The costliest signatures suffice to detect a straggler.


class DeviceKey(NamedTuple):
    """The identity of a device in a report."""

    workload: str
    job_id: str
    device: int
    rank: int | None  # Distinguishes the containers and hosts that all call their device 0.
    chip: str
    run: str = ""  # Set only if grouped by run.
    namespace: str = ""
    variant: str = ""
    # `host` and `pod` are set only if they distinguish devices that were profiled concurrently.
    host: str = ""
    pod: str = ""

    @property
    def job(self) -> tuple[str, str, str]:
        """Equal for devices that are compared with each other."""
        return self.namespace, self.job_id or self.workload, self.chip

    @property
    def location(self) -> str:
        """The host and pod for display, such as `node1/pod-a`. Empty if neither is set."""
        return "/".join(dict.fromkeys(filter(None, (self.host, self.pod))))

    @property
    def title(self) -> str:
        rank = "" if self.rank in (None, self.device) else f" (rank {self.rank})"
        return f"Device {self.device}{rank}{f' on {self.location}' if self.location else ''}"


class DeviceRow(NamedTuple):
    """One device's row of the report."""

    key: DeviceKey
    split: TimeBreakdown
    totals: dict[ExecutionKind, CallTotal]
    straggler_ratio: float | None
    inferred_steps: int = 0
    clock_ratio: float | None = None  # The measured core frequency divided by the rated one.
    waiting_ns: int = 0  # In kernels that wait for peers.
    straggler_evidence: str | None = None


class DeviceStep(NamedTuple):
    key: DeviceKey
    run: str
    step: StepRow


class _DeviceAccumulator:
    def __init__(self) -> None:
        self.time = DeviceTimeTotals()
        self.cells = signatures.SignatureCells(_MAX_CELLS)
        self.clock_sums = np.zeros(2)  # Kernel time multiplied by the clock ratio, and that kernel time.

    def merge_partial(self, other: _DeviceAccumulator) -> None:
        self.time = DeviceTimeTotals(Counter(self.time.save_state()) + Counter(other.time.save_state()))
        self.cells.add_table(other.cells.get_total())
        self.cells.trim_to_limit()
        self.clock_sums += other.clock_sums


class _RunDevice(_DeviceAccumulator):
    """A device in the current run. Its rank and frequency may be recorded only after its last row."""

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__()
        self.info, self.hertz = info, 0.0
        self.first_ns, self.last_ns = END_OF_TIME, 0  # The range of its rows' start times.


class DeviceSummary:
    """Totals and steps by device. With `by_run`, each run has its own devices."""

    def __init__(self, by_run: bool = False) -> None:
        self.follows_step_kernel = False
        self._by_run = by_run
        self._devices: dict[DeviceKey, _DeviceAccumulator] = defaultdict(_DeviceAccumulator)
        self._steps: list[DeviceStep] = []
        # First and last start of each run with a host or pod.
        self._spans: list[tuple[int, int, DeviceKey]] = []
        self._current: dict[int, _RunDevice] = {}

    @property
    def steps(self) -> list[DeviceStep]:
        display_keys = self._map_display_keys()
        return [step._replace(key=display_keys[step.key]) for step in self._steps]

    def add_batch(self, batch: Batch, analyzed: AnalyzedBatch) -> None:
        """Add `batch` to its device's time range, totals and kernel durations in the current run."""
        if batch.device.id not in self._current:
            self._current[batch.device.id] = _RunDevice(batch.device)
        device, named = self._current[batch.device.id], analyzed.named
        if batch.device.rank is not None:
            device.info = batch.device
        device.hertz = batch.core_hertz or device.hertz
        starts = batch.start_ns
        device.first_ns = int(starts.min(initial=device.first_ns, where=starts > 0))
        device.last_ns = int(starts.max(initial=device.last_ns))
        calls = np.bincount(named.index, minlength=len(named.ops))
        device.time.add_calls(named, calls, sum_by_group(named.index, batch.duration_ns, len(named.ops)))
        if len(analyzed.kernel_rows):
            device.cells.add_rows(batch, named, analyzed.kernel_rows)

    def get_run_cells(self) -> dict[int, GroupedSums]:
        """Return the signature cells of the current run, by device id."""
        return {device_id: device.cells.get_total() for device_id, device in self._current.items()}

    def finish_run(
        self, origin: RunOrigin, analyses: Mapping[int, DeviceAnalysis], selected_steps: StepsByDevice | None
    ) -> None:
        """Add the current run to the totals. With `selected_steps`, their time replaces that of the whole run."""
        labels = dict(origin.labels)
        for device_id, analysis in analyses.items():
            device = self._current.pop(device_id)
            info = device.info
            key = DeviceKey(
                workload=origin.workload,
                job_id=labels.get("job_id", ""),
                device=device_id,
                rank=info.rank,
                chip=info.chip,
                run=origin.path if self._by_run else "",
                namespace=labels.get("namespace", ""),
                variant=info.variant,
                host=info.hostname or parse_worker_name(PurePath(origin.path)),
                pod=labels.get("pod", ""),
            )
            steps = analysis.steps if selected_steps is None else selected_steps.get(device_id, ())
            splits = [step.split for step in steps if step.split]
            device.time.count_steps(steps)
            if not selected_steps or len(splits) < len(steps):
                splits = [analysis.split]
            device.time.add_breakdown(reduce(TimeBreakdown.add_breakdown, splits, TimeBreakdown()))
            if device.hertz and info.rated_mhz:
                ratio = device.hertz / (info.rated_mhz * 1e6)
                device.clock_sums += np.array([ratio, 1]) * device.time.get_total(ExecutionKind.KERNEL).time_ns
            self._devices[key].merge_partial(device)
            self._steps += (DeviceStep(key, origin.path, step) for step in steps)
            if key.location:
                self._spans.append((device.first_ns, device.last_ns, key))
            self.follows_step_kernel |= analysis.follows_step_kernel

    def merge_partial(self, other: DeviceSummary) -> None:
        for key, device in other._devices.items():
            self._devices[key].merge_partial(device)
        self._steps += other._steps
        self._spans += other._spans
        self.follows_step_kernel |= other.follows_step_kernel

    def build_rows(self) -> list[DeviceRow]:
        """Return a row for each device that has executions, sorted by key."""
        devices: dict[DeviceKey, _DeviceAccumulator] = defaultdict(_DeviceAccumulator)
        for key, display_key in self._map_display_keys().items():
            devices[display_key].merge_partial(self._devices[key])
        jobs: dict[tuple[str, str, str], list[DeviceKey]] = defaultdict(list)
        for key, device in devices.items():
            if device.time.get_total(ExecutionKind.KERNEL).calls:
                jobs[key.job].append(key)
        ratios: dict[DeviceKey, tuple[float, str]] = {}
        for job in jobs.values():
            for variant in {key.variant for key in job}:
                peers = {key: devices[key] for key in job if is_compatible_variant(key.variant, variant)}
                ratios |= {k: v for k, v in _compute_straggler_ratios(peers).items() if k.variant == variant}
        rows = [
            DeviceRow(
                key,
                device.time.split,
                totals,
                ratios[key][0] if key in ratios else None,
                device.time.inferred_steps,
                round(float(np.divide(*device.clock_sums)), 6) if device.clock_sums[1] else None,
                device.time.waiting_ns,
                ratios[key][1] if key in ratios else None,
            )
            for key, device in devices.items()
            if any(map(any, (totals := {k: device.time.get_total(k) for k in ExecutionKind}).values()))
        ]
        return sorted(rows, key=lambda row: row.key._replace(rank=row.key.rank or 0))

    def _map_display_keys(self) -> dict[DeviceKey, DeviceKey]:
        """Map each key to the reported one, which has no host or pod unless their runs overlap in time.

        Consecutive locations, such as those of a restarted pod, are therefore one device.
        """
        end_times: dict[DeviceKey, dict[DeviceKey, int]] = defaultdict(dict)
        concurrent = set()
        for first_ns, last_ns, key in sorted(self._spans, key=lambda span: span[0]):
            peers = end_times[base_key := key._replace(host="", pod="")]
            if any(end_ns > first_ns and _are_different_locations(key, peer) for peer, end_ns in peers.items()):
                concurrent.add(base_key)
            peers[key] = max(peers.get(key, 0), last_ns)
        pairs = ((key, key._replace(host="", pod="")) for key in self._devices)
        return {key: key if base_key in concurrent else base_key for key, base_key in pairs}


def _are_different_locations(first: DeviceKey, second: DeviceKey) -> bool:
    """Return whether both keys have a host and it differs, or both have a pod and it differs."""
    return any(a and b and a != b for a, b in ((first.host, second.host), (first.pod, second.pod)))


def _compute_straggler_ratios(peers: dict[DeviceKey, _DeviceAccumulator]) -> dict[DeviceKey, tuple[float, str]]:
    """Return the straggler ratio and its evidence, for each of `peers` that can be compared."""
    profiles = [signatures.build_profile(device.cells.get_total()) for device in peers.values()]
    tables = compare_with_peers(profiles, [device.time.split.profiled_ns for device in peers.values()])
    return {
        key: (float(table["ratio"][0]), Evidence(table["evidence"][0]).name.lower())
        for key, table in zip(peers, tables, strict=True)
        if len(table["key"])
    }
