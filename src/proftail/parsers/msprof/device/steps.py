"""Derives one device's steps from the most reliable step marks in its run."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from proftail.common.arrays import mark_run_starts, take_or_default
from proftail.parsers.batch import UNKNOWN, Ints
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.chips.base import Chip
from proftail.parsers.msprof.framing import Records, select_records
from proftail.parsers.msprof.host.step_marks import MAX_STEPS, HostStepMarks, StepRanges
from proftail.parsers.msprof.metadata import DeviceClock
from proftail.parsers.state import Stateful

_STEP_TAG = 10
_STEP_START, _STEP_END = 60000, 60001
_MODEL_START, _MODEL_END, _ITERATION_END = 0, 1, 4
_MSTX_MARKS = (11, 12)
_USED_MARKS = (_STEP_START, _STEP_END, _MODEL_START, _MODEL_END, _ITERATION_END, *_MSTX_MARKS)
_MAX_MARKS = 4 * MAX_STEPS
_EXPORT_TOLERANCE_NS = 500  # The export rounds its start times.


class StepSource(IntEnum):
    """Step sources in order of preference. A run keeps the first that it uses, so that no step is counted twice."""

    TRACE = 1
    MSTX = 2
    STEP_MARKS = 3
    ITERATIONS = 4
    EXPORT = 5


class DeviceStepMarks(ColumnTable):
    mark = IntColumn()
    model = IntColumn()
    index = IntColumn()
    tick = IntColumn()


class StepSpans(ColumnTable):
    """Step intervals in Unix nanoseconds."""

    number = IntColumn()
    times = IntColumn(2)
    launches = IntColumn(2)  # The bounds of its kernels' launch times, or 0 for a device-marked step.


class DeviceStepTracker(Stateful):
    SAVED = ("marks", "source", "last_number")

    def __init__(self, host: HostStepMarks) -> None:
        self.marks = DeviceStepMarks()
        self.source = 0
        self.last_number = -1  # The number of the last emitted step.
        self.spans = StepSpans()
        self._host = host

    def add_records(self, records: Records, chip: Chip) -> None:
        """Append the step marks among the `ts_track` `records`, keeping the last `_MAX_MARKS`."""
        steps = select_records(records, records["tag"] == _STEP_TAG).view(chip.step_layout.dtype)
        steps = select_records(steps, np.isin(steps["mark"], _USED_MARKS))
        new = DeviceStepMarks.from_columns(len(steps), **{name: steps[name] for name in DeviceStepMarks.COLUMN_INDEXES})
        self.marks = (self.marks + new)[-_MAX_MARKS:]

    def update_spans(self, clock: DeviceClock, is_final: bool, is_torch: bool) -> StepSpans:
        """Return the new steps to emit. All sources except `StepSource.TRACE` wait for the end of the run."""
        for source, spans in self._build_candidates(clock, is_torch):
            if len(spans) and self.source in (0, source):
                self.spans = spans[np.argsort(spans.times[0], kind="stable")]
                if source == StepSource.TRACE or is_final or len(self.marks) > _MAX_MARKS // 2:
                    new = spans[spans.number > self.last_number]
                    self.source = int(source)
                    self.last_number = int(new.number.max(initial=self.last_number))
                    return new
                break
        return StepSpans()

    def get_step_numbers(self, start_ns: Ints, launch_ns: Ints) -> Ints:
        """Return the step number of each execution. A step on the host's clock contains the executions it launched."""
        spans = self.spans
        by_start = _find_containing_step(spans, spans.times, start_ns + _EXPORT_TOLERANCE_NS * self._is_exported)
        if not spans.launches.all():
            return by_start
        return np.where(launch_ns == UNKNOWN, by_start, _find_containing_step(spans, spans.launches, launch_ns))

    @property
    def _is_exported(self) -> bool:
        return self.source in (0, StepSource.EXPORT) and bool(self._host.exported)

    def _build_candidates(self, clock: DeviceClock, is_torch: bool) -> Iterator[tuple[StepSource, StepSpans]]:
        """Yield the step spans of each available source, most reliable first."""
        host = self._host
        if len(traced := host.traced):
            times = clock.framework_to_unix_ns(traced.times)
            launches = clock.framework_to_unix_ns(np.maximum(traced.times, traced.launched))
            yield (
                StepSource.TRACE,
                StepSpans.from_columns(len(traced), number=traced.number, times=times, launches=launches),
            )
        if len(host.mstx):
            yield StepSource.MSTX, self._build_mstx_spans(host.mstx, clock)
        if len(self.marks):
            yield StepSource.STEP_MARKS, self._pair_marks(self.marks, _STEP_START, (_STEP_END,), clock)
            if not is_torch:  # Under torch_npu, a compiled graph is only part of a step.
                yield StepSource.ITERATIONS, self._build_iteration_spans(clock)
        if host.exported:
            times = np.array([*host.exported.values()]).T
            yield StepSource.EXPORT, StepSpans.from_columns(len(host.exported), number=[*host.exported], times=times)

    def _build_mstx_spans(self, ranges: StepRanges, clock: DeviceClock) -> StepSpans:
        """Return the spans of `ranges`. A range on a stream uses its two device marks, which are more accurate."""
        times = clock.host_to_unix_ns(ranges.times)
        spans = StepSpans.from_columns(len(ranges), number=ranges.number, times=times, launches=times)
        marks = self.marks[np.isin(self.marks.mark, _MSTX_MARKS)]
        marks = marks[np.lexsort((marks.tick, marks.index))]
        first = np.searchsorted(marks.index, ranges.mark)
        has_both_marks = np.searchsorted(marks.index, ranges.mark, "right") - first == 2
        for side in (0, 1):
            spans.times[side, has_both_marks] = clock.to_unix_ns(marks.tick[first[has_both_marks] + side])
        return spans

    def _build_iteration_spans(self, clock: DeviceClock) -> StepSpans:
        """Return the iterations of the model with the longest total time. Other models do setup or evaluation."""
        marks, ends = self.marks, (_ITERATION_END, _MODEL_END)
        models = np.unique(marks.model[marks.mark == _MODEL_START])[:64].tolist()
        runs = (self._pair_marks(marks[marks.model == m], _MODEL_START, ends, clock) for m in models)
        return max(runs, key=lambda spans: int(np.diff(spans.times, axis=0).sum()), default=StepSpans())

    @staticmethod
    def _pair_marks(marks: DeviceStepMarks, start: int, ends: tuple[int, ...], clock: DeviceClock) -> StepSpans:
        """Return a span for each `start` mark that is directly followed by one of `ends` with the same step index."""
        marks = marks[np.isin(marks.mark, (start, *ends))]
        marks = marks[np.lexsort((marks.tick, marks.index))]
        starts = marks.mark == start
        first = np.flatnonzero(starts[:-1] & ~starts[1:] & ~mark_run_starts(marks.index)[1:])
        times = clock.to_unix_ns(np.stack([marks.tick[first], marks.tick[first + 1]]))
        return StepSpans.from_columns(len(first), number=marks.index[first] & layouts.NONE, times=times)


def _find_containing_step(spans: StepSpans, bounds: Ints, times: Ints) -> Ints:
    """Return the number of the span whose `bounds` contain each of `times`, or `UNKNOWN`."""
    indexes = np.searchsorted(bounds[0], times, "right") - 1
    indexes[times > take_or_default(bounds[1], indexes)] = -1
    return take_or_default(spans.number, indexes, UNKNOWN)
