"""The time breakdown and kernel order of one side of a comparison, by step and over the whole span."""

from collections.abc import Mapping
from functools import reduce
from itertools import islice

import numpy as np

from proftail.aggregation.core.execution_table import KEY_MASK, ExecutionTable, KernelTrait
from proftail.aggregation.core.run_analyzer import DeviceAnalysis, StepRow
from proftail.aggregation.core.timeline import FinalizedInterval, TimeBreakdown
from proftail.aggregation.offline.comparison.replacements import Calls

# The kernel order is kept only for the start of a few devices' runs, since a model's steps repeat.
_MAX_SEQUENCES, _MAX_SEQUENCE_LENGTH = 8, 16_384


class StepTimes:
    """Collects the steps, time breakdowns and kernel sequences that `RunAnalyzer` returns for each run."""

    def __init__(self) -> None:
        self.spans: list[TimeBreakdown] = []  # One for each run and device.
        self.follows_step_kernel = False
        self.steps_by_run: dict[str, dict[int, list[StepRow]]] = {}  # By run path and device id.
        self._sequences: dict[tuple[str, int], ExecutionTable] = {}

    @property
    def steps(self) -> list[StepRow]:
        return [step for run in self.steps_by_run.values() for steps in run.values() for step in steps]

    def sum_time_breakdown(self, per_step: bool) -> TimeBreakdown:
        """Return the total time breakdown of the steps, or without `per_step` of the whole spans."""
        splits = [step.split for step in self.steps if step.split] if per_step else self.spans
        return reduce(TimeBreakdown.add_breakdown, splits, TimeBreakdown())

    @property
    def step_time_outside_tasks_ns(self) -> int:
        """A lower bound on the step time outside the first and last tasks, which host-side step markers include."""
        return max(self.sum_time_breakdown(True).profiled_ns - self.sum_time_breakdown(False).profiled_ns, 0)

    def add_intervals(self, run_path: str, device_id: int, intervals: list[FinalizedInterval]) -> None:
        """Append the kernels of `intervals` to the device's sequence, within the limits."""
        key = run_path, device_id
        for interval in intervals:
            if key in self._sequences or len(self._sequences) < _MAX_SEQUENCES:
                sequence = self._sequences.get(key, ExecutionTable())
                if capacity := _MAX_SEQUENCE_LENGTH - len(sequence):
                    kernels = np.flatnonzero(~interval.rows.has_trait(KernelTrait.NO_KERNEL))
                    self._sequences[key] = sequence + interval.rows[kernels[:capacity]]

    def finish_run(self, run_path: str, analyses: Mapping[int, DeviceAnalysis]) -> None:
        """Record each device's final intervals, its whole span, and its steps that contain kernels."""
        for device_id, analysis in analyses.items():
            self.add_intervals(run_path, device_id, analysis.intervals)
            if analysis.split.profiled_ns:
                self.spans.append(analysis.split)
            self.follows_step_kernel |= analysis.follows_step_kernel
            steps = [step for step in analysis.steps if step.split and step.kernel_calls]
            self.steps_by_run.setdefault(run_path, {})[device_id] = steps

    def merge_partial(self, other: StepTimes) -> None:
        self.spans += other.spans
        self.follows_step_kernel |= other.follows_step_kernel
        self.steps_by_run |= other.steps_by_run
        self._sequences.update(islice(other._sequences.items(), _MAX_SEQUENCES - len(self._sequences)))

    def list_sequences(self, names: dict[int, str]) -> list[Calls]:
        """Return the kernel sequences. `names` maps name keys to names; kernels that it lacks are omitted."""
        columns = (
            zip((rows.token & KEY_MASK).tolist(), (rows.end - rows.start).tolist(), strict=True)
            for rows in self._sequences.values()
        )
        return [[(names[key], ns) for key, ns in calls if key in names] for calls in columns]
