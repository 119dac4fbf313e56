"""Infers the steps of a run without step markers from a stream of kernels, in bounded memory."""

from typing import ClassVar, NamedTuple

import numpy as np

from proftail.aggregation.core import step_period
from proftail.aggregation.core.execution_table import ExecutionTable, KernelTrait
from proftail.aggregation.core.step_period import MAX_ANCHOR_OFFSET, StepPeriod
from proftail.parsers.batch import END_OF_TIME
from proftail.parsers.state import State, Stateful

FIRST_ATTEMPT_KERNELS, LAST_ATTEMPT_KERNELS = 8192, 65_536  # The kernel counts at which period detection is attempted.
_TIMEOUT_STEPS = 8  # After this many step lengths without a step, the period is detected again.
_MAX_FAILURES = 7


class DetectedStep(NamedTuple):
    number: int  # The marker's number. Inferred steps count from 1.
    inferred: bool
    start_ns: int
    end_ns: int


class StepDetector(Stateful):
    """Infers steps. A step lasts from its first kernel's start to the next step's start.

    A final step ends with its last kernel, and counts only if it appears complete. The result does not depend on how
    the kernels are batched.
    """

    SAVED: ClassVar = {
        "held": "buffer",
        "looked": "has_attempted",
        "skip": "backoff_kernels",
        "failures": "failure_count",
        "cycle": "period",
        "named": "has_step_kernel",
        "number": "number",
        "open_ns": "open_ns",
        "kernels": "kernel_count",
        "since_step": "kernels_since_step",
        "previous_kernels": "previous_kernel_count",
        "end_ns": "end_ns",
    }

    def __init__(self) -> None:
        self.buffer = ExecutionTable()  # During detection, all kernels so far. Afterwards, the last few.
        self.has_attempted = False
        self.backoff_kernels = self.failure_count = 0  # Detection is expensive, so it backs off after a failure.
        self.period: StepPeriod | None = None
        self.has_step_kernel = False  # The configured step kernel has run, and replaces period detection.
        self.number = 0
        self.open_ns = 0  # The start of the current step; 0 for none.
        self.kernel_count = 0  # The kernel count of the current step.
        self.kernels_since_step = 0  # The kernel count since the last returned step.
        self.previous_kernel_count = 0
        self.end_ns = 0

    def add_kernels(self, rows: ExecutionTable) -> list[DetectedStep]:
        """Add kernels in order of start, and return the steps that have ended."""
        steps: list[DetectedStep] = []
        if not self.has_step_kernel and (named := rows.has_trait(KernelTrait.STEP_KERNEL)).any():
            first = int(named.argmax())
            steps = self.add_kernels(rows[:first])
            rows, self.has_step_kernel, self.open_ns = rows[first:], True, 0
        while len(rows):
            rows = self._track_steps(rows, steps) if self.has_step_kernel or self.period else self._detect_period(rows)
        return steps

    def flush_steps(self) -> list[DetectedStep]:
        """Return the remaining steps at the end of the run, or where records were lost. More kernels may follow."""
        steps = []
        if not self.has_step_kernel and not self.period and len(self.buffer):
            self.period = step_period.detect_step_period(self.buffer, require_certain=False)
            steps = self.add_kernels(self._reset_buffer()) if self.period else []
        if self.has_step_kernel:
            is_complete = self.kernel_count >= self.previous_kernel_count * 0.9
        else:
            is_complete = bool(self.period and self.period.is_complete_step(self.kernel_count, self.buffer.token))
        if self.open_ns and is_complete:
            steps.append(DetectedStep(self.number, True, self.open_ns, self.end_ns))
        self._reset_buffer()
        return steps

    def _reset_buffer(self) -> ExecutionTable:
        """Discard the current step, and return and clear the buffered kernels."""
        buffered, self.buffer, self.has_attempted = self.buffer, ExecutionTable(), False
        self.open_ns = self.kernel_count = self.kernels_since_step = 0
        return buffered

    def _detect_period(self, rows: ExecutionTable) -> ExecutionTable:
        """Buffer `rows`, and attempt period detection if there are enough. Return the rows that remain to be
        processed.
        """
        if self.backoff_kernels:
            skipped = min(self.backoff_kernels, len(rows))
            self.backoff_kernels -= skipped
            return rows[skipped:]
        capacity = (LAST_ATTEMPT_KERNELS if self.has_attempted else FIRST_ATTEMPT_KERNELS) - len(self.buffer)
        self.buffer += rows[:capacity]
        if len(rows) < capacity:
            return ExecutionTable()
        self.period = step_period.detect_step_period(self.buffer, require_certain=not self.has_attempted)
        if self.period:
            self.failure_count = 0
            return self._reset_buffer() + rows[capacity:]
        if self.has_attempted:
            self.failure_count = min(self.failure_count + 1, _MAX_FAILURES)
            self.backoff_kernels = self.failure_count * LAST_ATTEMPT_KERNELS
            self._reset_buffer()
        else:
            self.has_attempted = True
        return rows[capacity:]

    def _track_steps(self, rows: ExecutionTable, steps: list[DetectedStep]) -> ExecutionTable:
        """Append the steps that end in `rows` to `steps`. If the period times out, return the rows after that point."""
        period = None if self.has_step_kernel else self.period
        anchors = (
            rows.get_identifiers(period.column) == period.anchor if period else rows.has_trait(KernelTrait.STEP_KERNEL)
        )
        anchor_offset, timeout_kernels = (
            (period.anchor_offset, period.length * _TIMEOUT_STEPS) if period else (0, END_OF_TIME)
        )
        step_start_index, last_step_index = -self.kernel_count, -self.kernels_since_step  # Indexes into `rows`.
        start, buffered_starts = rows.start, self.buffer.start
        for anchor_index in np.flatnonzero(anchors).tolist():
            if anchor_index - last_step_index >= timeout_kernels:
                break
            if (boundary := anchor_index - anchor_offset) < -len(buffered_starts):
                continue
            start_ns = int(start[boundary] if boundary >= 0 else buffered_starts[boundary])
            if 0 < self.open_ns < start_ns and (
                not period or period.is_length_in_tolerance(boundary - step_start_index)
            ):
                steps.append(DetectedStep(self.number, True, self.open_ns, start_ns))
                last_step_index, self.previous_kernel_count = anchor_index, boundary - step_start_index
            self.number += 1
            self.open_ns, step_start_index = start_ns, boundary
        if len(rows) - last_step_index > timeout_kernels:
            self.period = None
            self._reset_buffer()
            return rows[last_step_index + timeout_kernels :]
        self.kernel_count, self.kernels_since_step = len(rows) - step_start_index, len(rows) - last_step_index
        self.end_ns = max(self.end_ns, int(rows.end.max()))
        self.buffer = (self.buffer + rows[-MAX_ANCHOR_OFFSET:])[-MAX_ANCHOR_OFFSET:]
        return ExecutionTable()

    def restore_state(self, state: State) -> None:
        super().restore_state(state)
        self.period = state["cycle"] and StepPeriod(*state["cycle"])
