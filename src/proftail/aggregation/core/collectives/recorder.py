"""Records each device's collectives. It is the part of a mergeable consumer that collective matching reads."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np

from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.run_analyzer import AnalyzedBatch, DeviceAnalysis
from proftail.aggregation.core.timeline import FinalizedInterval, TimeBreakdown
from proftail.parsers.batch import END_OF_TIME, Batch, Communicator, DeviceInfo, ExecutionKind, Ints
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.sessions import parse_worker_name

MAX_COLLECTIVES_PER_DEVICE = 250_000  # In one run.
MAX_COLLECTIVES = 50_000_000  # In the whole input.
MIN_PAUSE_NS = 2_000_000  # No launch takes this long.


class CollectiveTable(ColumnTable):
    """The collectives of one device in one run, at 72 bytes each."""

    group = IntColumn()  # This and the next two columns are `Batch.collective_ids`.
    sequence = IntColumn()
    replay = IntColumn()
    op = IntColumn()  # An index into `RankRun.op_names`.
    start_ns = IntColumn()
    duration_ns = IntColumn()
    payload_bytes = IntColumn()
    exposed_ns = IntColumn()  # The part of the duration that no compute overlaps.
    wait_ns = IntColumn()  # Set by `match_collectives`, and -1 if the collective is unmatched.


@dataclass(eq=False)
class RankRun:
    """One device in one run."""

    origin: RunOrigin
    device: DeviceInfo  # Without `communicators`, which all runs share through `communicators` below.
    collectives: CollectiveTable = field(default_factory=CollectiveTable)  # Empty if `exceeds_limit`.
    op_names: dict[str, int] = field(default_factory=dict)
    communicators: dict[int, Communicator] = field(default_factory=dict)
    communication_ns: int = 0
    first_ns: int = END_OF_TIME
    last_ns: int = 0
    split: TimeBreakdown = field(default_factory=TimeBreakdown)
    host_pause_ns: int = 0  # Host-bound idle time in gaps of over `MIN_PAUSE_NS`.
    step_count: int = 0
    step_ns: int = 0  # The total duration of its steps.
    marked_steps: range = range(0)
    exceeds_limit: bool = False

    @property
    def rank(self) -> int:
        """The recorded rank, or else the device id."""
        return self.device.id if self.device.rank is None else self.device.rank

    @property
    def host(self) -> str:
        return self.device.hostname or parse_worker_name(PurePath(self.origin.path))

    @property
    def job(self) -> tuple[str, str]:
        """The namespace, and the job id or else the workload."""
        labels = dict(self.origin.labels)
        return labels.get("namespace", ""), labels.get("job_id") or self.origin.workload

    @property
    def identity(self) -> tuple[int, str]:
        """A value that is unique within one profiling window of a job."""
        if self.device.rank is None:
            return self.rank, self.host or dict(self.origin.labels).get("pod", "")
        return self.rank, ""

    def discard_collectives(self) -> None:
        self.collectives, self.exceeds_limit = CollectiveTable(), True


class CollectiveRecorder:
    """Collects a `RankRun` for each device that ran a collective. It is picklable, and merges in run order."""

    def __init__(self) -> None:
        self.runs: list[RankRun] = []
        self._current: dict[int, RankRun] = {}
        self._pending: dict[int, CollectiveTable] = {}  # By device: collectives that end after the finalized time.
        self._communicators: dict[Communicator, Communicator] = {}  # Interns them: each member lists all members.
        self._collective_count = 0

    def add_batch(self, batch: Batch, analyzed: AnalyzedBatch) -> None:
        """Record the collectives of `batch`, and measure the exposed time of those in finalized intervals."""
        device_id = batch.device.id
        if device_id not in self._current:
            self._current[device_id] = RankRun(RunOrigin("", ""), batch.device)
            self._pending[device_id] = CollectiveTable()
        run = self._current[device_id]
        if batch.device.rank is not None or run.device.rank is None:
            run.device = batch.device
        if len(rows := np.flatnonzero(analyzed.kinds == int(ExecutionKind.COLLECTIVE))):
            self._add_collectives(run, batch, analyzed, rows)
        self._measure_exposure(run, analyzed.intervals)

    def finish_run(self, origin: RunOrigin, analyses: Mapping[int, DeviceAnalysis]) -> list[RankRun]:
        """Complete and return the current run's devices that ran a collective."""
        runs = []
        for device_id, analysis in analyses.items():
            run = self._current.pop(device_id)
            self._measure_exposure(run, analysis.intervals)
            table = run.collectives + self._pending.pop(device_id)
            if not run.op_names:
                continue
            run.collectives = table[np.lexsort((table.start_ns, table.group))]
            run.origin, run.split = origin, analysis.split
            run.step_count = len(analysis.steps)
            run.step_ns = sum(step.end_ns - step.start_ns for step in analysis.steps)
            if numbers := [step.number for step in analysis.steps if not step.inferred]:
                run.marked_steps = range(min(numbers), max(numbers) + 1)
            for communicator in run.device.communicators:
                min_size = max(communicator.min_size, run.communicators.get(communicator.key, communicator).min_size)
                run.communicators[communicator.key] = communicator._replace(min_size=min_size)
            run.device = run.device._replace(communicators=())
            runs.append(run)
        self._add_runs(runs)
        return runs

    def merge_partial(self, partial: CollectiveRecorder) -> None:
        self._add_runs(partial.runs)

    def _add_runs(self, runs: Iterable[RankRun]) -> None:
        """Append `runs`, sharing equal communicators. Discard the collectives of a run that would exceed
        `MAX_COLLECTIVES`.
        """
        for run in runs:
            if self._collective_count + len(run.collectives) > MAX_COLLECTIVES:
                run.discard_collectives()
            self._collective_count += len(run.collectives)
            for key, communicator in run.communicators.items():
                run.communicators[key] = self._communicators.setdefault(communicator, communicator)
            self.runs.append(run)

    def _add_collectives(self, run: RankRun, batch: Batch, analyzed: AnalyzedBatch, rows: Ints) -> None:
        """Add the collectives at `rows` to the totals of `run` and to its pending table. Discard all of the run's
        collectives if they exceed `MAX_COLLECTIVES_PER_DEVICE`.
        """
        start_ns, duration_ns = batch.start_ns[rows], batch.duration_ns[rows]
        run.communication_ns += int(duration_ns.sum())
        run.first_ns = min(run.first_ns, int(start_ns.min()))
        run.last_ns = max(run.last_ns, int((start_ns + duration_ns).max()))
        pending = self._pending[batch.device.id]
        op_indexes, inverse = np.unique(analyzed.named.index[rows], return_inverse=True)
        names = (analyzed.named.names[index].op_type for index in op_indexes.tolist())
        ops = np.array([run.op_names.setdefault(name, len(run.op_names)) for name in names])
        if run.exceeds_limit or len(run.collectives) + len(pending) + len(rows) > MAX_COLLECTIVES_PER_DEVICE:
            run.discard_collectives()
            self._pending[batch.device.id] = CollectiveTable()
            return
        group, sequence, replay = (0, 0, 0) if batch.collective_ids is None else batch.collective_ids[rows].T
        self._pending[batch.device.id] = pending + CollectiveTable.from_columns(
            len(rows),
            group=group,
            sequence=sequence,
            replay=replay,
            op=ops[inverse],
            start_ns=start_ns,
            duration_ns=duration_ns,
            payload_bytes=batch.bytes_in[rows],
            wait_ns=-1,
        )

    def _measure_exposure(self, run: RankRun, intervals: Iterable[FinalizedInterval]) -> None:
        """Add the host pauses in `intervals` to `run`, and their exposed communication to its pending collectives."""
        for interval in intervals:
            host_ns = interval.gaps.launched_ns - interval.gaps.start_ns
            run.host_pause_ns += int(host_ns[host_ns > MIN_PAUSE_NS].sum())
            if len(pending := self._pending[run.device.id]):
                end_ns = pending.start_ns + pending.duration_ns
                _, exposed_ns, *_ = interval.compute_cumulative_breakdown(np.stack([pending.start_ns, end_ns]))
                pending.exposed_ns[:] += exposed_ns[1] - exposed_ns[0]
                has_ended = end_ns <= interval.end_ns
                run.collectives += pending[np.flatnonzero(has_ended)]
                self._pending[run.device.id] = pending[np.flatnonzero(~has_ended)]
