"""Detects a run that was decoded without errors but cannot have been decoded correctly.

The statistics are sums, minima and maxima, so the result does not depend on how the run was split into batches.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import msgspec
import numpy as np

from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import END_OF_TIME, Batch, ExecutionKind, Op

MAX_DURATION_NS = 24 * 3600 * 10**9
MAX_MEAN_CONCURRENCY = 64  # No supported device has this many cores.
MIN_SAMPLE_SIZE = 16  # Fewer tasks with no duration, or before the profiler's start, can occur in a correct run.
CONCLUSIVE_TASK_COUNT = 4096  # More than a device can have queued when profiling starts.

_PLACEHOLDER_NAME = re.compile(r"refer_?to_?\w{0,64}|placeholder|unknown|undefined|null", re.IGNORECASE)


@lru_cache(maxsize=4096)
def _has_placeholder_name(op: Op) -> bool:
    return op.kind == ExecutionKind.KERNEL and bool(_PLACEHOLDER_NAME.fullmatch(op.name))


class Plausibility(msgspec.Struct):
    """Statistics of the compute tasks of one reading of a run. The field names are stored keys."""

    task_count: int = 0
    task_ns: float = 0.0
    unattributed_count: int = 0
    unattributed_ns: float = 0.0
    placeholder_count: int = 0
    placeholder_ns: float = 0.0
    placeholder_name: str = ""
    invalid_duration_count: int = 0
    before_start_count: int = 0
    # By device: the summed duration, first start and last end of the tasks that have a start time.
    device_spans: dict[int, tuple[float, int, int]] = {}
    # The evidence at the moment when counting was stopped in favour of an export.
    rejection: str = ""

    def add_output(self, output: ParserOutput) -> None:
        self.before_start_count += output.dropped_records["before_start"]
        for batch in output.batches:
            if len(batch.op):
                self._add_batch(batch)

    def get_evidence(self) -> str:
        """Return why the run is implausible, or an empty string if it is plausible."""
        count = self.task_count
        if self.invalid_duration_count:
            return f"{self.invalid_duration_count:,} of {count:,} tasks have a duration below 0 or above 24 hours"
        if self.before_start_count > max(count, MIN_SAMPLE_SIZE):
            total_count = count + self.before_start_count
            return f"{self.before_start_count:,} of {total_count:,} tasks end before the profiler started"
        if count >= MIN_SAMPLE_SIZE and not self.task_ns:
            return f"all {count:,} tasks have a duration of 0"
        for device, (task_ns, start_ns, end_ns) in sorted(self.device_spans.items()):
            if (concurrency := task_ns / max(end_ns - start_ns, 1)) > MAX_MEAN_CONCURRENCY:
                return f"device {device} runs {concurrency:,.0f} tasks at once on average"
        if 2 * (unnamed_ns := self.unattributed_ns + self.placeholder_ns) > self.task_ns:
            causes = {
                f"{self.unattributed_count:,} unattributed tasks": self.unattributed_count,
                f"{self.placeholder_count:,} kernels named {self.placeholder_name}": self.placeholder_count,
            }
            tasks = " and ".join(cause for cause, task_count in causes.items() if task_count)
            return f"{unnamed_ns / self.task_ns:.0%} of its compute time is in {tasks}"
        return self.rejection

    def try_reject(self, is_fully_read: bool) -> bool:
        """Return whether to stop counting the run. Until `is_fully_read`, that takes a large sample."""
        if is_fully_read or self.task_count >= CONCLUSIVE_TASK_COUNT:
            self.rejection = self.rejection or self.get_evidence()
        return bool(self.rejection)

    def _add_batch(self, batch: Batch) -> None:
        """Add the compute tasks of `batch` to the totals of unattributed, placeholder and invalid tasks, and to the
        time span of its device.
        """
        counts = np.bincount(batch.op, minlength=len(batch.ops))
        sums_ns = np.bincount(batch.op, batch.duration_ns, len(batch.ops))
        is_compute = np.zeros(len(batch.ops), np.bool_)
        for index in np.flatnonzero(counts).tolist():
            op, count, sum_ns = batch.ops[index], int(counts[index]), float(sums_ns[index])
            is_compute[index] = op.kind in (ExecutionKind.KERNEL, ExecutionKind.UNATTRIBUTED)
            if op.kind == ExecutionKind.UNATTRIBUTED:
                self.unattributed_count += count
                self.unattributed_ns += sum_ns
            elif _has_placeholder_name(op):
                self.placeholder_count += count
                self.placeholder_ns += sum_ns
                self.placeholder_name = op.name
        self.task_count += int(counts[is_compute].sum())
        self.task_ns += float(sums_ns[is_compute].sum())
        selected = is_compute[batch.op]
        self.invalid_duration_count += int((selected & (batch.duration_ns.view(np.uint64) > MAX_DURATION_NS)).sum())
        selected &= batch.start_ns > 0
        if selected.any():
            starts, durations = batch.start_ns[selected], batch.duration_ns[selected]
            task_ns, start_ns, end_ns = self.device_spans.get(batch.device.id, (0.0, END_OF_TIME, 0))
            self.device_spans[batch.device.id] = (
                task_ns + float(durations.sum(dtype=np.float64)),
                min(start_ns, int(starts.min())),
                max(end_ns, int((starts + durations).max())),
            )


def mark_placeholders_unattributed(output: ParserOutput) -> None:
    """Turn kernels with a placeholder name into unattributed tasks, which an export can still supply."""

    def convert_ops(ops: Sequence[Op]) -> list[Op]:
        return [Op(ExecutionKind.UNATTRIBUTED, "") if _has_placeholder_name(op) else op for op in ops]

    output.batches = [replace(batch, ops=convert_ops(batch.ops)) for batch in output.batches]
    output.late_counters = [late._replace(ops=convert_ops(late.ops)) for late in output.late_counters]
