"""Kernel names, time breakdown and steps of a run that is read to its end."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core.device_run import DeviceRun, FinalizedOutput
from proftail.aggregation.core.execution_table import ExecutionTable, KernelTrait
from proftail.aggregation.core.names import KernelNameNormalizer, NamedOps
from proftail.aggregation.core.step_inference import LAST_ATTEMPT_KERNELS, DetectedStep
from proftail.aggregation.core.timeline import FinalizedInterval, TimeBreakdown
from proftail.parsers.batch import UNKNOWN, Batch, ExecutionKind, Ints

MAX_RETAINED_ROWS = 2 * LAST_ATTEMPT_KERNELS


class StepRow(NamedTuple):
    """A step's totals. `kernel_calls` and `split` are None if it was detected over `MAX_RETAINED_ROWS` after its
    start.
    """

    number: int
    inferred: bool
    start_ns: int
    end_ns: int
    kernel_calls: int | None
    split: TimeBreakdown | None  # It sums to the step's duration: time outside the profile is idle.


class AnalyzedBatch(NamedTuple):
    named: NamedOps
    kinds: Ints  # The `ExecutionKind` of each row.
    kernel_rows: Ints  # The indexes of the rows of `ExecutionKind.KERNEL`.
    intervals: list[FinalizedInterval]  # The intervals of the device's time that the batch finalized.


class DeviceAnalysis(NamedTuple):
    """The result for one device in one run."""

    intervals: list[FinalizedInterval]  # The intervals that the end of the run finalized.
    steps: list[StepRow]
    split: TimeBreakdown
    follows_step_kernel: bool


class RunAnalyzer:
    """Analyses all devices of one run at a time. `step_kernel` names the kernel that begins a step, if known."""

    def __init__(self, namer: KernelNameNormalizer, step_kernel: str = "") -> None:
        self.namer = namer
        self.step_kernel = step_kernel
        self._devices: dict[int, DeviceAnalyzer] = {}

    def add_batch(self, batch: Batch) -> AnalyzedBatch:
        """Return the names, kinds and kernel rows of `batch`, and the intervals that it finalizes on its device."""
        if batch.device.id not in self._devices:
            self._devices[batch.device.id] = DeviceAnalyzer(self.step_kernel)
        named = self.namer.normalize_batch(batch)
        kinds = named.kinds[named.index]
        intervals = self._devices[batch.device.id].add_batch(batch, named)
        return AnalyzedBatch(named, kinds, np.flatnonzero(kinds == int(ExecutionKind.KERNEL)), intervals)

    def finish_run(self) -> dict[int, DeviceAnalysis]:
        """Return the result for each device id, in ascending order, and reset for the next run."""
        devices, self._devices = self._devices, {}
        return {
            device_id: DeviceAnalysis(device.finish_run(), device.steps, device.split, device.follows_step_kernel)
            for device_id, device in sorted(devices.items())
        }


class DeviceAnalyzer:
    """Analyses one device in one run. `add_batch` and `finish_run` return the intervals that they finalized.

    `steps` and `split` are complete after `finish_run`. Marked steps replace all inferred ones.
    """

    def __init__(self, step_kernel: str = "") -> None:
        self.steps: list[StepRow] = []
        self.split = TimeBreakdown()
        self._run = DeviceRun(step_kernel)
        self._pending_steps: list[DetectedStep] = []
        self._retained_intervals: deque[tuple[FinalizedInterval, Ints]] = (
            deque()
        )  # Each with the start times of its kernels.
        self._retained_row_count = 0
        self._evicted_until_ns = 0
        self._is_raw = False
        self._kernel_counts_by_step: Counter[int] = Counter()  # Kernel counts by the step number in their source.

    @property
    def follows_step_kernel(self) -> bool:
        return self._run.step_detector.has_step_kernel

    def add_batch(self, batch: Batch, named: NamedOps) -> list[FinalizedInterval]:
        """Count the kernels of `batch` by step number, and return the intervals that it finalizes."""
        self._is_raw = batch.device.level is not None
        if (numbered := batch.step >= 0).any():
            numbered &= named.kinds[named.index] == int(ExecutionKind.KERNEL)
            numbers, counts = np.unique(batch.step[numbered], return_counts=True)
            self._kernel_counts_by_step.update(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))
        return self._add_finalized(self._run.add_batch(batch, named), is_last=False)

    def finish_run(self) -> list[FinalizedInterval]:
        """Finalize the remaining time and return its intervals. Sort `steps`, dropping inferred ones if there are
        markers.
        """
        intervals = self._add_finalized(self._run.flush_pending(), is_last=True)
        self._retained_intervals.clear()
        final_steps = (
            step._replace(kernel_calls=self._kernel_counts_by_step.get(step.number, step.kernel_calls))
            for step in self.steps
            if not (step.inferred and self._run.has_markers)
        )
        self.steps = sorted(final_steps, key=lambda step: step.start_ns)
        return intervals

    def _add_finalized(self, finalized: FinalizedOutput, is_last: bool) -> list[FinalizedInterval]:
        """Add `finalized`, measure the steps that have ended, and evict the intervals that are no longer needed."""
        for interval in finalized.intervals:
            self.split = self.split.add_breakdown(interval.compute_breakdown())
            kernels = interval.rows.start[~interval.rows.has_trait(KernelTrait.NO_KERNEL)]
            self._retained_intervals.append((interval._replace(rows=ExecutionTable()), kernels))
            self._retained_row_count += len(kernels) + 1
        finalized_until_ns = self._retained_intervals[-1][0].end_ns if self._retained_intervals else 0
        steps = [*self._pending_steps, *finalized.steps, *finalized.late_marked_steps]
        self._pending_steps = [step for step in steps if step.end_ns > finalized_until_ns and not is_last]
        if ended := [step for step in steps if step.end_ns <= finalized_until_ns or is_last]:
            self.steps += self._measure_steps(ended)
        # A raw run's step markers may come last, but its rows show in advance that it has some.
        is_final = self._is_raw and self.steps and not self._run.has_markers
        needed_ns = self.steps[-1].start_ns if is_final else 0
        while self._retained_intervals and (
            self._retained_intervals[0][0].end_ns < needed_ns
            or self._retained_row_count - len(self._retained_intervals[0][1]) > MAX_RETAINED_ROWS
        ):
            oldest, kernels = self._retained_intervals.popleft()
            self._retained_row_count -= len(kernels) + 1
            self._evicted_until_ns = oldest.end_ns
        return finalized.intervals

    def _measure_steps(self, steps: list[DetectedStep]) -> list[StepRow]:
        """Return `steps` with their kernel counts and time breakdowns, from the retained intervals."""
        bounds = np.array([step[2:] for step in steps], np.int64).T
        sums = np.zeros((1 + len(TimeBreakdown._fields), *bounds.shape), np.int64)
        for interval, kernels in reversed(self._retained_intervals):
            if interval.end_ns < bounds[0].min():
                break
            sums += [np.searchsorted(kernels, bounds), *interval.compute_cumulative_breakdown(bounds)]
        calls, *parts = sums[:, 1] - sums[:, 0]
        parts[2] = bounds[1] - bounds[0] - parts[0] - parts[1]
        splits = map(TimeBreakdown._make, np.transpose(parts).tolist())
        return [
            StepRow(*step, *(measured if step.start_ns > self._evicted_until_ns else (None, None)))
            for step, *measured in zip(steps, calls.tolist(), splits, strict=True)
        ]


def find_step_numbers(steps: Sequence[StepRow], start_ns: Ints) -> Ints:
    """Return the number of the step that contains each of `start_ns`, or `UNKNOWN`. `steps` must be sorted by start."""
    table = np.array([(UNKNOWN, 0, 0), *((s.number, s.start_ns, s.end_ns) for s in steps)]).T
    number, _, end = table[:, np.searchsorted(table[1, 1:], start_ns, "right")]
    numbers: Ints = np.where(start_ns < end, number, UNKNOWN)
    return numbers
