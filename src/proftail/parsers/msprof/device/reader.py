"""The device side of the join: consumes one device's streams and emits its batches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from proftail.parsers.base import CHUNK_BYTES, Diagnostic, ParserOutput
from proftail.parsers.batch import END_OF_TIME, Batch, DeviceInfo, Ints, LateCounters
from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.device import auxiliary_streams
from proftail.parsers.msprof.device.auxiliary_streams import FREQUENCY_STREAMS, TRACK_STREAM, FrequencyHistory
from proftail.parsers.msprof.device.batch_builder import DeviceBatchBuilder, get_base_columns
from proftail.parsers.msprof.device.collectives import CollectiveAssembler
from proftail.parsers.msprof.device.device_scheduled_tasks import MAX_MARKS, FusedCommunicationTracker
from proftail.parsers.msprof.device.executions import JoinedRows
from proftail.parsers.msprof.device.pmu_join import PmuJoin
from proftail.parsers.msprof.device.pmu_metrics import PmuMetricCalculator
from proftail.parsers.msprof.device.steps import DeviceStepTracker
from proftail.parsers.msprof.device.task_log import MAX_UNMATCHED_AT_STOP, TaskLog
from proftail.parsers.msprof.framing import MAX_TICK, RecordFramer, Records, filter_records
from proftail.parsers.msprof.host.reader import HostReader
from proftail.parsers.msprof.host.step_marks import STEP_STREAMS
from proftail.parsers.msprof.host.task_metadata import ON_AI_CPU, ROW, TaskEntries
from proftail.parsers.msprof.metadata import DeviceSetup, RunSetup
from proftail.parsers.msprof.run_context import RunContext
from proftail.parsers.state import Stateful

# A task that has been running for longer than this no longer delays the device's watermark.
_OPEN_TASK_TIMEOUT_SECONDS = 60


class DeviceReader(Stateful):
    """The reader of one device. It is created on discovery, and reads its streams after `start_reading`."""

    SAVED = (
        *("log", "ai_cpu_log", "collectives", "rows", "pmu", "frequencies", "scheduled"),
        *("steps", "sequence", "gap_ahead", "after_gap", "horizon_ns"),
    )

    def __init__(self, device_id: int, run_setup: RunSetup, context: RunContext, host: HostReader) -> None:
        self._directory, self._run_setup, self._context = f"device_{device_id}", run_setup, context
        self._chip, self._host, self._limit = run_setup.chip, host, context.max_pending
        self.log_stream = f"{self._directory}/{self._chip.log_stream}"
        self._pmu_stream = f"{self._directory}/{self._chip.pmu_stream}"
        self._track_stream = f"{self._directory}/{TRACK_STREAM}"
        self.scheduled = FusedCommunicationTracker(device_id, self._chip, context, host.records)
        min_batch_size = max(min(self._limit, context.tasks_per_read) // 2, 1)
        self.log = TaskLog(self._chip, context, host, self.scheduled, min_batch_size)
        self.ai_cpu_log = TaskLog(self._chip, context, host, self.scheduled, 1)
        self.collectives = CollectiveAssembler(context.descriptions)
        self.rows = JoinedRows()  # Rows that wait for their counters.
        self.pmu = PmuJoin(max(self._limit, 2 * context.tasks_per_read))
        self.frequencies = FrequencyHistory()
        self.steps = DeviceStepTracker(context.step_marks)
        self.sequence = -1  # The sequence number of the log's last record.
        self.gap_ahead = self.after_gap = False
        self.horizon_ns = 0
        self.batch_builder: DeviceBatchBuilder | None = None
        self._has_new_data = True
        self._last_metadata: tuple[DeviceInfo, float] | None = None  # The device info and core clock of the last batch.

    def start_reading(self, setup: DeviceSetup, output: ParserOutput) -> None:
        """Create the batch builder for `setup`, and report unknown counter events in `output`."""
        pmu_metrics = PmuMetricCalculator(self._chip, setup)
        if unknown := ", ".join(pmu_metrics.unknown_events):
            message = f"counter events {unknown} are unknown; dump prints their raw counts"
            stream = f"{self._directory}/sample.json"
            output.diagnostics.append(Diagnostic("unknown_event", message, stream))
        self.batch_builder = DeviceBatchBuilder(
            self._run_setup, setup, pmu_metrics, self._context, self.frequencies, self.steps
        )

    @property
    def columns(self) -> list[str]:
        has_counters = self._pmu_stream in self._context.watermarks.read_status.unread_bytes and self._has_counters
        pmu_metrics = self.batch_builder.pmu_metrics.columns if self.batch_builder and has_counters else []
        return get_base_columns(self._chip) + pmu_metrics

    @property
    def pending_count(self) -> int:
        launched = sum(int(log.matcher.pending_kernel_mask.sum()) for log in self._logs)
        buffered_tables = self.collectives.incomplete, self.scheduled.kernels, self.rows
        return launched + self._unmatched_count + sum(map(len, buffered_tables))

    @property
    def awaits_host(self) -> bool:
        return self._unmatched_count > 0

    @property
    def has_unemitted_rows(self) -> bool:
        """Whether any executions, on disk or buffered, have not been emitted yet."""
        has_unread = not self._context.watermarks.is_drained(self.log_stream, self._track_stream)
        return has_unread or self.awaits_host or not self.rows.is_emitted.all()

    @property
    def needs_host(self) -> bool:
        return any(log.needs_host for log in self._logs)

    @property
    def buffered_bytes(self) -> int:
        tables = (table for log in self._logs for table in (log.unmatched, log.matcher.pool))
        scheduled = self.scheduled.tasks, self.scheduled.main_tasks.marks
        return sum(table.nbytes for table in (*tables, *scheduled, self.rows, self.pmu.records))

    @property
    def is_log_incomplete(self) -> bool:
        """Whether the task log lacks kernels that the device must have written by now."""
        watermarks, matcher = self._context.watermarks, self.log.matcher
        if not self.batch_builder or self._unmatched_count or not watermarks.is_drained(self.log_stream):
            return False
        if not watermarks.has_ended:
            return self.log.is_full
        last = self.batch_builder.setup.clock.get_latest_launch(np.array([self.log.pairing.last_tick]))
        later = matcher.pool.time[matcher.pending_kernel_mask] > last + watermarks.disorder_ticks
        return int(later.sum()) > MAX_UNMATCHED_AT_STOP

    def should_pause_host(self, is_needed: bool) -> bool:
        """Return whether to pause reading host tasks for this device. `is_needed` means that some device needs them."""
        watermarks, log = self._context.watermarks, self.log
        if self.needs_host:
            return False
        if len(log.unmatched) or (self.batch_builder and not watermarks.is_drained(self.log_stream)):
            return not len(log.unmatched) or log.is_full or not is_needed
        if log.is_full:
            return not log.is_timed_out(self.log_stream)
        is_ahead = log.matcher.pending_task_count >= self._limit
        return is_ahead and not is_needed and not watermarks.read_status.quiet

    def get_read_size(self, stream: str, has_id_encoding: bool) -> int:
        """Return how many bytes to read from `stream`, which belongs to this device and has unread data."""
        watermarks = self._context.watermarks
        if not self.batch_builder:
            return 0
        if stream == self._track_stream:
            return CHUNK_BYTES * (not len(self.ai_cpu_log.unmatched))
        if stream not in (self.log_stream, self._pmu_stream, self.scheduled.stream):
            return CHUNK_BYTES
        if not has_id_encoding:
            return 0
        if stream == self.log_stream:
            prerequisites = [f"{self._directory}/{name}" for name in FREQUENCY_STREAMS]
            if watermarks.read_status.complete:  # Read the step marks first, so that every row gets its step.
                prerequisites += STEP_STREAMS
                prerequisites += [self._track_stream] * (not self._chip.ai_cpu_in_track)
            is_blocked = len(self.log.unmatched) or self.scheduled.has_unread_markers
            is_ready = not is_blocked and self.rows.is_emitted.all()
            size = 2 * self._context.tasks_per_read * self._chip.log_layout.size
            return size if is_ready and watermarks.is_drained(*prerequisites) else 0
        log_is_read = not len(self.log.unmatched) and watermarks.is_drained(self.log_stream)
        if stream == self.scheduled.stream:
            has_capacity = len(self.scheduled.main_tasks.marks) < MAX_MARKS
            return CHUNK_BYTES * bool(has_capacity or log_is_read or len(self.scheduled.kernels))
        has_capacity = len(self.pmu.records) < self._context.tasks_per_read or watermarks.read_status.quiet
        return CHUNK_BYTES * bool(len(self.rows) or not self._has_counters or (log_is_read and has_capacity))

    def feed_bytes(self, stream: str, data: bytes, framer: RecordFramer, output: ParserOutput) -> None:
        """Decode `data` and buffer its records in the component that reads `stream`. Count an unused stream as skipped
        bytes.
        """
        assert self.batch_builder, f"received {stream} before the device was initialised"
        self._has_new_data = True
        chip, clock, name = self._chip, self.batch_builder.setup.clock, stream.partition("/")[2]
        expanded = bool(self._host.records.expanded)
        if stream == self.log_stream:
            records = framer.split_records(data, chip.log_layout, output)
            self._check_sequence(records, output)
            events = chip.decode_task_events(records, expanded)
            self.log.add_events(events[events.tick.view(np.uint64) < MAX_TICK], clock, output)
            self.after_gap, self.gap_ahead = self.after_gap or self.gap_ahead, False
        elif stream == self._pmu_stream and self._has_counters:
            self.pmu.add_records(
                chip.decode_counter_records(framer.split_records(data, chip.pmu_layout, output), expanded)
            )
        elif stream == self.scheduled.stream:
            records = framer.split_records(data, layouts.AI_CPU_MARK, output)
            self.scheduled.main_tasks.add_records(records, expanded)
        elif name == TRACK_STREAM:
            records = framer.split_records(data, layouts.TRACK, output)
            records = filter_records(records, records["tick"] < MAX_TICK, "bad_timestamp", output)
            self.steps.add_records(records, chip)
            if chip.ai_cpu_in_track:
                self.ai_cpu_log.add_events(auxiliary_streams.decode_ai_cpu_events(records, chip), clock, output)
        elif name in FREQUENCY_STREAMS:
            self.frequencies.add_records(framer.split_records(data, layouts.FREQUENCY, output), name)
        else:
            output.skipped_bytes["unused_stream"] += len(data)

    def mark_dirty(self) -> None:
        """Make the next drain process this device, because the run's metadata or step marks changed."""
        self._has_new_data = True

    def reset_stream(self, stream: str, output: ParserOutput) -> None:
        """After a discontinuity in the task log, drop the unpaired events and forget the matched positions and sequence
        number.
        """
        if stream == self.log_stream:
            self.log.pairing.drop_incomplete(output)
            self.log.matcher.matched_positions.clear()
            self.sequence, self.gap_ahead = -1, True

    def add_entries(self, entries: TaskEntries) -> None:
        """Add the host task `entries` to the matcher of the log in which their executions will appear."""
        if self._chip.ai_cpu_in_track:
            on_ai_cpu = entries.role & ON_AI_CPU != 0
            self.ai_cpu_log.matcher.add_tasks(entries[on_ai_cpu])
            entries = entries[~on_ai_cpu]
        self.log.matcher.add_tasks(entries)

    def drain_output(self, is_final: bool, output: ParserOutput) -> None:
        """Emit the finalized rows. `is_final` means that the run has ended and its host tasks have been read."""
        watermarks, has_new_data, self._has_new_data = self._context.watermarks, self._has_new_data, False
        unmatched, new = self._unmatched_count, JoinedRows()
        if self.batch_builder and unmatched:
            clock = self.batch_builder.setup.clock
            new = self.log.pop_matched_rows(clock, output)
            new += self.ai_cpu_log.pop_matched_rows(clock, output)
        if self.batch_builder:
            is_final &= watermarks.is_drained(self.log_stream, self._track_stream) and not self._unmatched_count
        # In a run with many devices, most have no new data in a given read cycle.
        is_waiting = len(self.scheduled.kernels) or not self.rows.is_emitted.all()
        if self.batch_builder and (has_new_data or is_final or self._unmatched_count < unmatched or is_waiting):
            collectives = self.collectives.assemble_collectives(new, is_final and watermarks.has_ended, output)
            if len(new) or len(collectives):
                self.rows = new.select_between(self.rows, np.flatnonzero(new.role & ROW), collectives)
            batches = list(self._build_auxiliary_batches(self.batch_builder, new, is_final, output))
            batches += list(self._build_kernel_batches(self.batch_builder, is_final, output))
            self._emit_batches(batches, self.batch_builder, is_final, output)
        for log in self._logs:
            log.enforce_limits(self.log_stream if log is self.log else self._track_stream, output)
            if is_final and watermarks.read_status.complete:
                log.matcher.drop_pending(output)
                log.pairing.drop_incomplete(output)
                self.collectives.drop_incomplete(output)

    def get_operand_keys(self) -> Iterator[Ints]:
        yield self.rows.operands
        for log in self._logs:
            yield log.matcher.pool.operands

    @property
    def _logs(self) -> tuple[TaskLog, TaskLog]:
        return self.log, self.ai_cpu_log

    @property
    def _unmatched_count(self) -> int:
        return len(self.log.unmatched) + len(self.ai_cpu_log.unmatched)

    @property
    def _has_counters(self) -> bool:
        return bool(self.batch_builder and self.batch_builder.setup.events[0])

    def _check_sequence(self, records: Records, output: ParserOutput) -> None:
        """Report lost records, which appear as jumps in the sequence numbers of `records`."""
        if not len(records):
            return
        numbers = records["head"] >> self._chip.sequence_shift
        increments = np.diff(numbers, prepend=np.uint16(self.sequence & 15)) & 15
        jumps = int(np.count_nonzero(increments[int(self.sequence < 0) :] > 1))
        self.sequence = int(numbers[-1]) & 15
        if jumps:
            output.dropped_records["device_log_gap"] += jumps
            message = "the device lost task records, so some kernels are missing from the totals"
            output.diagnostics.append(Diagnostic("device_log_gap", message, self.log_stream))

    def _build_auxiliary_batches(
        self, batch_builder: DeviceBatchBuilder, new: JoinedRows, is_final: bool, output: ParserOutput
    ) -> Iterator[Batch]:
        """Yield the batches of steps and of fused operators' communication."""
        on_cores = (new.role & (ROW | ON_AI_CPU) == ROW) & (new.collective == 0)
        self.frequencies.sample_intervals(new.start[on_cores], new.end[on_cores])
        clock, last = batch_builder.setup.clock, self.log.pairing.last_tick
        now = int(self.log.unmatched.end.min(initial=last))
        fused = self.scheduled.build_collectives(new, now, clock.mhz, is_final, output)
        # Steps are emitted with the first tasks, so that the plausibility check accepts or rejects both.
        if last and (len(fused) or not self._are_counters_lagging):
            has_all_marks = is_final and self._context.watermarks.is_drained(*STEP_STREAMS)
            if len(steps := self.steps.update_spans(clock, has_all_marks, self._context.is_torch)):
                yield batch_builder.build_step_batch(steps)
        if len(fused):
            yield batch_builder.build_execution_batch(fused, None, True, output)

    @property
    def _are_counters_lagging(self) -> bool:
        """Whether unread counter records belong to the buffered rows."""
        has_unread = self._has_counters and not self._context.watermarks.is_drained(self._pmu_stream)
        return has_unread and len(self.rows) > 0 and self.pmu.is_lagging(self.rows, self._chip)

    def _build_kernel_batches(
        self, batch_builder: DeviceBatchBuilder, is_final: bool, output: ParserOutput
    ) -> Iterator[Batch]:
        """Yield batches of the buffered rows, joined with the counters that have arrived. Keep emitted rows that still
        await counters, and report those counters later in `output.late_counters`.
        """
        rows, has_unread = self.rows, not self._context.watermarks.is_drained(self._pmu_stream)
        if not len(rows) or self._are_counters_lagging:
            return
        exhausted = not self._has_counters or (is_final and self._context.watermarks.has_ended and not has_unread)
        exhausted |= self._context.watermarks.read_status.complete and not has_unread
        if len(self.pmu.records):
            mhz = batch_builder.setup.clock.mhz
            is_finalized, sums = self.pmu.join_rows(rows, self._chip, mhz, exhausted, output)
            finalized_rows, rows = rows[is_finalized], rows[~is_finalized]
            if (new := finalized_rows.is_emitted == 0).any():
                yield batch_builder.build_execution_batch(finalized_rows[new], sums.select_rows(new), True, output)
            if not new.all():
                late = batch_builder.build_execution_batch(finalized_rows[~new], sums.select_rows(~new), False, output)
                output.late_counters.append(LateCounters.from_batch(late))
        # A duration waits for unread counters on disk, but never for counters that are not written yet.
        if (exhausted or not has_unread) and not rows.is_emitted.all():
            yield batch_builder.build_execution_batch(rows[rows.is_emitted == 0], None, True, output)
            rows.is_emitted[:] = 1
        self.rows = JoinedRows() if exhausted else rows
        if (excess := min(len(self.rows) - self.pmu.limit, int(self.rows.is_emitted.sum()))) > 0:
            output.dropped_records["counters_never_came"] += excess
            self.rows = self.rows[excess:]

    def _emit_batches(
        self, batches: list[Batch], batch_builder: DeviceBatchBuilder, is_final: bool, output: ParserOutput
    ) -> None:
        """Append `batches` to `output` with the new watermark. Emit an empty batch if only metadata changed."""
        pending_tick = self._get_earliest_pending_tick(batch_builder)
        if self.rows.is_emitted.all():  # Otherwise their counters are being read.
            earliest_tick = int(self.rows.start.min(initial=pending_tick))
            self.pmu.drop_expired(earliest_tick * self._chip.counters_have_ticks, output)
        self.scheduled.drop_expired(pending_tick)
        before, self.horizon_ns = self.horizon_ns, self._compute_horizon(batch_builder, pending_tick, is_final)
        device, hertz = metadata = self._get_metadata(batch_builder)
        has_changed, self._last_metadata = metadata != self._last_metadata and self.horizon_ns > 0, metadata
        if not batches and (self.horizon_ns > before or has_changed):
            batches = [batch_builder.build_execution_batch(JoinedRows(), None, True, output)]
        for batch in batches:
            horizon = self.horizon_ns if batch is batches[-1] else before
            after_gap = self.after_gap and len(batch.op) > 0
            self.after_gap &= not after_gap
            output.batches.append(
                replace(batch, device=device, horizon_ns=horizon, after_gap=after_gap, core_hertz=hertz)
            )

    def _get_metadata(self, batch_builder: DeviceBatchBuilder) -> tuple[DeviceInfo, float]:
        return self._context.framework_metadata.annotate_device(batch_builder.setup.device), self.frequencies.mean_hertz

    def _get_earliest_pending_tick(self, batch_builder: DeviceBatchBuilder) -> int:
        """Return the start tick of the earliest execution that may still become a row."""
        last = self.log.pairing.last_tick
        open_ticks = np.concatenate([self.log.pairing.open_starts.tick, self.collectives.incomplete.start])
        open_ticks = open_ticks[
            open_ticks > last - round(_OPEN_TASK_TIMEOUT_SECONDS * batch_builder.setup.clock.mhz * 1e6)
        ]
        pending_ticks = [log.unmatched.start for log in self._logs] + [self.scheduled.kernels.start]
        return min(int(ticks.min(initial=last)) for ticks in (open_ticks, *pending_ticks))

    def _compute_horizon(self, batch_builder: DeviceBatchBuilder, pending_tick: int, is_final: bool) -> int:
        """Return the watermark in Unix nanoseconds: no later row is expected to start before it."""
        clock, unemitted_starts = batch_builder.setup.clock, self.rows.start[self.rows.is_emitted == 0]
        if not self.log.pairing.last_tick and not self.ai_cpu_log.pairing.last_tick:
            return self.horizon_ns
        if is_final and not len(unemitted_starts) and not len(self.scheduled.kernels):
            if self._context.watermarks.read_status.complete:
                return END_OF_TIME
            ticks = np.array([max(log.pairing.last_tick for log in self._logs)])
            return max(self.horizon_ns, int(clock.to_unix_ns(ticks)[0]))
        horizon = clock.to_unix_ns(unemitted_starts.min(initial=pending_tick, keepdims=True))[0]
        # AI CPU tasks are timed only at stop, but cannot have started more than 1 ms before their launch.
        ai_cpu_matcher = self.ai_cpu_log.matcher
        launches = clock.host_to_unix_ns(ai_cpu_matcher.pool.time[ai_cpu_matcher.pending_kernel_mask]) - 1_000_000
        return max(self.horizon_ns, int(launches.min(initial=horizon)))
