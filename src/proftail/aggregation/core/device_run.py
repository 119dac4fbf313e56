"""Converts the batches of one device in one run into finalized intervals and steps."""

from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from proftail.aggregation.core import execution_table
from proftail.aggregation.core.execution_table import KernelTrait
from proftail.aggregation.core.names import NamedOps
from proftail.aggregation.core.step_inference import DetectedStep, StepDetector
from proftail.aggregation.core.timeline import DeviceTimeline, FinalizedInterval
from proftail.parsers.batch import END_OF_TIME, Batch, ExecutionKind, Ints, Mask
from proftail.parsers.state import State, Stateful


class FinalizedOutput(NamedTuple):
    """The intervals and steps that one call finalized."""

    intervals: list[FinalizedInterval]
    steps: list[DetectedStep]  # They do not overlap.
    late_marked_steps: list[DetectedStep]  # Marked steps whose time was already returned as inferred steps.


class DeviceRun(Stateful):
    """The timeline and steps of one device in one run. Steps are inferred only until the source has a step marker."""

    SAVED: ClassVar = {
        "timeline": "timeline",
        "finder": "step_detector",
        "marks": "marker_count",
        "marked": "has_markers",
        "inferred_until_ns": "inferred_until_ns",
    }

    def __init__(self, step_kernel: str = "") -> None:
        self._step_kernel = step_kernel
        self.timeline = DeviceTimeline()
        self.step_detector = StepDetector()
        self.marker_count = 0
        self.has_markers = False
        self.inferred_until_ns = 0
        self._backfill: DeviceTimeline | None = None  # For out-of-order rows that precede the finalized span.

    def add_batch(
        self, batch: Batch, named: NamedOps, latest_ns: int = END_OF_TIME, is_out_of_order: bool = False
    ) -> FinalizedOutput:
        """Add `batch` and return what it finalized. Rows that end after `latest_ns` add no time.

        With `is_out_of_order`, rows that precede the finalized span extend it at the next flush.
        """
        kinds = named.kinds[named.index]
        finalized = FinalizedOutput([], [], [])
        if not self.has_markers and (int(ExecutionKind.STEP) in named.kinds or (batch.step >= 0).any()):
            self.has_markers, self.step_detector = True, StepDetector()
        if batch.after_gap:
            finalized = self.flush_pending()
        token = execution_table.compute_tokens(named, self._step_kernel)[named.index]
        timeline_kinds = _get_timeline_kinds(batch, named)
        if is_out_of_order and (is_earlier := self._precedes_span(batch) & (kinds != ExecutionKind.STEP)).any():
            # A timeline ignores rows of the kind STEP, so each row goes to one of the two.
            backfill_kinds = np.where(is_earlier, timeline_kinds, int(ExecutionKind.STEP))
            timeline_kinds = np.where(is_earlier, int(ExecutionKind.STEP), timeline_kinds)
            self._backfill = self._backfill or DeviceTimeline()
            backfill_batch = replace(batch, horizon_ns=0)
            finalized.intervals.extend(self._backfill.add_batch(backfill_batch, backfill_kinds, latest_ns, token))
        self._add_intervals(self.timeline.add_batch(batch, timeline_kinds, latest_ns, token), finalized)
        if batch.horizon_ns == END_OF_TIME:
            finalized.intervals.extend(self._flush_backfill())
        for row in np.flatnonzero(kinds == int(ExecutionKind.STEP)).tolist() if self.has_markers else ():
            self.marker_count += 1
            number, start = int(batch.step[row]), int(batch.start_ns[row])
            end = start + int(batch.duration_ns[row])
            is_late = start > 0 and (start + end) // 2 < self.inferred_until_ns
            marked_step = DetectedStep(self.marker_count if number < 0 else number, False, start, end)
            (finalized.late_marked_steps if is_late else finalized.steps).append(marked_step)
        return finalized

    def flush_pending(self) -> FinalizedOutput:
        """Finalize and return everything that is buffered. More batches may follow."""
        finalized = FinalizedOutput(self._flush_backfill(), [], [])
        self._add_intervals(self.timeline.flush_intervals(), finalized)
        self._add_inferred_steps(self.step_detector.flush_steps(), finalized)
        return finalized

    def count_late_rows(self, batch: Batch, is_out_of_order: bool) -> int:
        """Return the number of executions in `batch` that would change finalized time or inferred steps.

        Rows before the batch's own horizon are excluded by `report` too, unless `is_out_of_order` is set.
        """
        starts, (first_ns, finalized_ns) = batch.start_ns, self.timeline.finalized_span
        is_late = (starts > 0) & (starts < finalized_ns)
        is_step = np.array([op.kind is ExecutionKind.STEP for op in batch.ops], np.bool_)[batch.op]
        if not is_out_of_order:
            is_late &= starts >= batch.horizon_ns
        elif (self.has_markers or is_step.any()) and not self.inferred_until_ns:
            backfilled_ns = self._backfill.finalized_span[1] if self._backfill else 0
            is_late &= (starts + batch.duration_ns > first_ns) | (starts < backfilled_ns)
        return int(np.count_nonzero(is_late & ~is_step))

    def save_state(self) -> State:
        return super().save_state() | ({"backfill": self._backfill.save_state()} if self._backfill else {})

    def restore_state(self, state: State) -> None:
        super().restore_state(state)
        if "backfill" in state:
            self._backfill = DeviceTimeline()
            self._backfill.restore_state(state["backfill"])

    def _precedes_span(self, batch: Batch) -> Mask:
        return (batch.start_ns > 0) & (batch.start_ns < self.timeline.finalized_span[0])

    def _flush_backfill(self) -> list[FinalizedInterval]:
        """Finalize the time from the first out-of-order row to the start of the finalized span."""
        backfill, self._backfill = self._backfill, None
        if backfill is None:
            return []
        backfill.extend_span(self.timeline.finalized_span[0])
        intervals = backfill.flush_intervals()
        self.timeline.include_earlier_span(backfill.finalized_span[0] or END_OF_TIME)
        return intervals

    def _add_intervals(self, intervals: list[FinalizedInterval], finalized: FinalizedOutput) -> None:
        """Append `intervals` to `finalized`. Without step markers, also infer steps from their kernels."""
        finalized.intervals.extend(intervals)
        for interval in () if self.has_markers else intervals:
            self._add_inferred_steps(
                self.step_detector.add_kernels(interval.rows[~interval.rows.has_trait(KernelTrait.NO_KERNEL)]),
                finalized,
            )

    def _add_inferred_steps(self, steps: list[DetectedStep], finalized: FinalizedOutput) -> None:
        """Append `steps` to `finalized`, and advance `inferred_until_ns` to their end."""
        if steps:
            finalized.steps.extend(steps)
            self.inferred_until_ns = steps[-1].end_ns


def _get_timeline_kinds(batch: Batch, named: NamedOps) -> Ints:
    """Return each row's `ExecutionKind` for the breakdown, where a collective's kernel may count as the collective.

    Such a kernel on the AI CPU starts early and waits, so it counts only if nothing better is recorded: for a fused
    operator in an export.
    """
    kinds = np.where(named.kinds == int(ExecutionKind.SCHEDULER), int(ExecutionKind.KERNEL), named.kinds)
    for op in np.flatnonzero(kinds == int(ExecutionKind.COLLECTIVE_PART)).tolist():
        is_fused = named.ops[op].name.endswith("Mc2AicpuKernel") and batch.device.level is None
        if is_fused or named.names[op].task_type != "AI_CPU":
            kinds[op] = ExecutionKind.COLLECTIVE
    return kinds[named.index]
