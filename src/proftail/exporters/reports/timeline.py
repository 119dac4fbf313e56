"""The tracks of a trace: steps, streams, collectives, idle gaps, launches and host calls."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import PurePath

import numpy as np
import pyarrow as pa

from proftail.aggregation.core.collectives.lookup import WaitLookup
from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.consumer import Consumer
from proftail.aggregation.core.names import KernelNameNormalizer
from proftail.aggregation.core.run_analyzer import RunAnalyzer, StepRow
from proftail.aggregation.core.timeline import FinalizedInterval
from proftail.exporters.reports.arrow_batches import ArrowBatchBuilder
from proftail.exporters.reports.dump import EXPORTED_KINDS
from proftail.exporters.reports.trace import TraceSlice, TraceTrack, TraceWriter, encode_arguments
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Batch, ExecutionKind, Ints, Mask
from proftail.parsers.host_calls import CallIntervals

_STEP_ORDER, _IDLE_ORDER, _LAUNCH_ORDER, _COLLECTIVE_ORDER, _STREAM_ORDER = range(5)
_ARGUMENT_COLUMNS = ("op_type", "task_type", "step", "input_shapes", "input_dtypes", "blocks")
_COLLECTIVE_DETAILS = ("group", "group_name", "sequence_number", "input_bytes", "wait_ns")
_CHUNK_ROWS = 8192  # Bounds the number of rows converted to Python objects at once.


class TimelineWriter(Consumer):
    """Writes to `trace` every slice that overlaps `start_ns` to `end_ns`. `steps` is by run path and device id.

    `shifts_ns` has the clock correction of each run path. `start_ns` and `end_ns` are corrected times.
    """

    def __init__(
        self,
        trace: TraceWriter,
        normalizer: KernelNameNormalizer,
        steps: Mapping[str, Mapping[int, Sequence[StepRow]]],
        start_ns: int,
        end_ns: int,
        waits: WaitLookup,
        shifts_ns: Mapping[str, int],
    ) -> None:
        self.execution_count = 0
        self._trace, self._steps = trace, steps
        self._bounds_ns, self._shifts_ns = (start_ns, end_ns), shifts_ns
        self._start_ns, self._end_ns = start_ns, end_ns  # By the clock of the current run.
        self._analyzer = RunAnalyzer(normalizer)
        self._batch_builder = ArrowBatchBuilder(
            normalizer, steps, kinds=(*EXPORTED_KINDS, ExecutionKind.UNATTRIBUTED), waits=waits
        )
        self._run_count = 0
        self._run_path = self._run_name = ""
        self._processes: dict[int, str] = {}  # The trace's process name for each device id of the run.
        self._last_launch_ns: dict[TraceTrack, int] = defaultdict(int)

    def start_run(self, origin: RunOrigin) -> None:
        """Reset the per-run tracks, and apply the run's clock shift to the trace and to the selected time range."""
        self._run_count += 1
        self._run_path, self._run_name = origin.path, f"{PurePath(origin.path).name} #{self._run_count}"
        self._trace.shift_ns = self._shifts_ns.get(origin.path, 0)
        self._start_ns, self._end_ns = (time_ns - self._trace.shift_ns for time_ns in self._bounds_ns)
        self._processes.clear()
        self._last_launch_ns.clear()
        self._batch_builder.start_run(origin)

    def add_output(self, output: ParserOutput) -> None:
        """Write devices before the host, because a viewer lists processes in order of appearance."""
        for batch in output.batches:
            self.add_batch(batch)
        for calls in output.host_calls:
            self._write_host_calls(calls.get_intervals())

    def add_batch(self, batch: Batch) -> None:
        """Write the executions and idle gaps that `batch` finalizes to its device's tracks."""
        device = batch.device
        rank = "" if device.rank is None else f"rank {device.rank} "
        self._processes.setdefault(device.id, f"{rank}device {device.id} ({self._run_name})")
        self._batch_builder.add_batch(batch)
        for executions in self._batch_builder.drain_batches():
            self._write_executions(executions)
        self._write_gaps(device.id, self._analyzer.add_batch(batch).intervals)

    def finish_run(self) -> None:
        self._batch_builder.finish_run()
        for executions in self._batch_builder.drain_batches():
            self._write_executions(executions)
        for device_id, analysis in self._analyzer.finish_run().items():
            self._write_gaps(device_id, analysis.intervals)
            self._write_steps(device_id, self._steps.get(self._run_path, {}).get(device_id, ()))

    def _write_steps(self, device: int, steps: Iterable[StepRow]) -> None:
        """Write a slice for each of `steps` that overlaps the selected time range."""
        track = TraceTrack(self._processes[device], "Steps", _STEP_ORDER)
        for number, inferred, start, end, calls, _ in steps:
            if start < self._end_ns and end > self._start_ns:
                name = f"step {number}{' (inferred)' * inferred}"
                arguments = encode_arguments(inferred=inferred, kernel_calls=calls)
                self._trace.add_slice(track, TraceSlice("step", name, start, end - start, arguments))

    def _write_gaps(self, device: int, intervals: Sequence[FinalizedInterval]) -> None:
        """Write each idle gap in the selected time range as up to two slices, split at the next task's launch time."""
        track = TraceTrack(self._processes[device], "Idle", _IDLE_ORDER)
        for gaps in (interval.gaps for interval in intervals):
            in_range = self._select_in_range(gaps.start_ns, gaps.end_ns)
            columns = (gaps.start_ns, gaps.launched_ns, gaps.end_ns, gaps.has_launch_time)
            for start, launched, end, has_launch_time in zip(
                *(column[in_range].tolist() for column in columns), strict=True
            ):
                if start < launched:
                    self._trace.add_slice(track, TraceSlice("idle", "idle: host", start, launched - start))
                if launched < end:
                    name = "idle: queued" if has_launch_time else "idle: unknown"
                    self._trace.add_slice(track, TraceSlice("idle", name, launched, end - launched))

    def _write_executions(self, executions: pa.RecordBatch) -> None:
        """Write a slice and a launch for each of `executions` in the selected time range, and count them."""
        start_times_ns = executions["start_ns"].fill_null(0).to_numpy()
        selected = executions.filter(
            self._select_in_range(start_times_ns, start_times_ns + executions["duration_ns"].to_numpy())
        )
        self.execution_count += len(selected)
        names = ("device", "stream", "kind", "name", "start_ns", "duration_ns", "launch_ns")
        for offset in range(0, len(selected), _CHUNK_ROWS):
            chunk = selected[offset : offset + _CHUNK_ROWS]
            columns = (chunk[name].to_pylist() for name in (*names, *_ARGUMENT_COLUMNS, *_COLLECTIVE_DETAILS))
            for device, stream, kind, name, start_ns, duration_ns, launch_ns, *arguments in zip(*columns, strict=True):
                track = _get_execution_track(self._processes[device], stream, kind == "collective")
                trace_slice = TraceSlice(
                    kind,
                    name or kind,
                    start_ns,
                    duration_ns,
                    _encode_execution_arguments(*arguments[: None if kind == "collective" else len(_ARGUMENT_COLUMNS)]),
                )
                self._add_launch(track, launch_ns, start_ns, self._trace.add_slice(track, trace_slice))

    def _write_host_calls(self, calls: CallIntervals) -> None:
        """Write a slice for each of `calls` in the selected time range, on a track per thread and level."""
        rows = np.flatnonzero(self._select_in_range(calls.start_ns, calls.end_ns))
        rows = rows[np.lexsort((-calls.end_ns[rows], calls.start_ns[rows]))]
        for api, thread, start, end in zip(*(column[rows].tolist() for column in calls[1:]), strict=True):
            level, name = calls.apis[api]
            track = TraceTrack(f"host ({self._run_name})", f"Thread {thread}, {level}", thread)
            self._trace.add_slice(track, TraceSlice("host_call", name, start, end - start), allow_nesting=True)

    def _add_launch(self, track: TraceTrack, launch_ns: int | None, start_ns: int, target: str) -> None:
        """Add a launch slice with a flow arrow to `target`.

        A graph replay is one launch, whose arrow goes to the first task on each stream.
        """
        if launch_ns and launch_ns != self._last_launch_ns[track]:
            self._last_launch_ns[track] = launch_ns
            # Clock error can put a launch after its task's start, but a flow arrow must point forward in time.
            marker_ns = max(min(launch_ns, start_ns - 1), self._trace.origin_ns)
            launch_track = TraceTrack(track.process, f"Launches for {track.name.lower()}", _LAUNCH_ORDER)
            self._trace.add_flow(
                self._trace.add_slice(launch_track, TraceSlice("launch", "launch", marker_ns, 1)), target
            )

    def _select_in_range(self, start_ns: Ints, end_ns: Ints) -> Mask:
        """Return a mask of the intervals that overlap the requested time range and start at or after the origin."""
        in_range: Mask = (start_ns >= self._trace.origin_ns) & (start_ns < self._end_ns)
        in_range &= (end_ns > self._start_ns) | (start_ns == self._start_ns)
        return in_range


@lru_cache(4096)
def _get_execution_track(process: str, stream: int | None, is_collective: bool) -> TraceTrack:
    if is_collective:
        return TraceTrack(process, "Collectives", _COLLECTIVE_ORDER)
    return TraceTrack(process, "Kernels" if stream is None else f"Stream {stream}", _STREAM_ORDER + (stream or 0))


@lru_cache(4096)
def _encode_execution_arguments(*values: object) -> str:
    return encode_arguments(**dict(zip((*_ARGUMENT_COLUMNS, *_COLLECTIVE_DETAILS), values, strict=False)))
