"""Converts the records of one device task log to rows that are joined with their host tasks."""

import numpy as np

from proftail.common.arrays import count_leading_true, take_or_default
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Ints, Mask
from proftail.parsers.columnar.interval_index import KeyTimeIndex
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof.chips.base import WHOLE_TASK, Chip, TaskCategory, TaskEvents, get_context_id
from proftail.parsers.msprof.device.device_scheduled_tasks import COMMUNICATOR_STREAMS, FusedCommunicationTracker
from proftail.parsers.msprof.device.executions import EventPairer, JoinedRows, TaskExecutions
from proftail.parsers.msprof.device.matching import TaskMatcher, TaskMatches
from proftail.parsers.msprof.files import GRAPH_TASKS, NAMES, TASKS
from proftail.parsers.msprof.framing import count_dropped
from proftail.parsers.msprof.host.reader import MAX_GRAPH_TASKS, HostReader
from proftail.parsers.msprof.host.task_metadata import LAST_MEMBER, MEMBER, ON_AI_CPU, REPLAY, ROW, STATIC, TaskMetadata
from proftail.parsers.msprof.metadata import DeviceClock
from proftail.parsers.msprof.run_context import RunContext
from proftail.parsers.state import Stateful

MAX_UNMATCHED_AT_STOP = 16  # Tasks that only the host or only the device records while profiling stops.
_RETAINED_REPLAY_COUNT = 64  # For tasks that outlast later replays.


class GraphReplays(ColumnTable):
    start = IntColumn()
    time = IntColumn()  # The host tick of its launch.


class TaskLog(Stateful):
    """Pairs the events of one task log, and matches the executions to host tasks."""

    SAVED = ("pairing", "unmatched", "matcher", "replays", "needs_host")

    def __init__(
        self,
        chip: Chip,
        context: RunContext,
        host: HostReader,
        scheduled: FusedCommunicationTracker,
        min_batch_size: int,
    ) -> None:
        self.pairing = EventPairer()
        self.unmatched = TaskExecutions()
        self.matcher = TaskMatcher()
        self.replays = GraphReplays()
        self.needs_host = False  # The next executions cannot be matched without more host tasks.
        self._chip, self._context, self._host, self._scheduled = chip, context, host, scheduled
        self._min_batch_size = min_batch_size  # In a backlog, a smaller batch waits for more host records.
        # This exceeds what a device can have queued or unflushed, even with a small `max_pending`.
        self._capacity = context.max_pending + 2 * context.tasks_per_read

    @property
    def is_full(self) -> bool:
        return len(self.matcher.pool) >= self._capacity and self.matcher.pending_task_count >= self._capacity

    def add_events(self, events: TaskEvents, clock: DeviceClock, output: ParserOutput) -> None:
        self.unmatched += self.pairing.pair_events(events, clock.mhz, output)

    def pop_matched_rows(self, clock: DeviceClock, output: ParserOutput) -> JoinedRows:
        """Remove the leading executions whose match is certain or has timed out, and return their rows."""
        host, unmatched, is_full = self._host, self.unmatched, self.is_full
        self.needs_host = bool(len(unmatched)) and host.has_more and not is_full
        required_tick = clock.get_latest_launch(unmatched.start[: self._min_batch_size][-1:])
        if not len(unmatched) or (self.needs_host and required_tick >= host.described_until):
            return JoinedRows()
        latest_launch = clock.get_latest_launch(unmatched.start)
        matches = self.matcher.match_executions(unmatched.key, clock.to_host_ticks(unmatched.start, -1), latest_launch)
        count = count_leading_true(self._is_finalized(matches, latest_launch, is_full))
        rows = self._build_rows(unmatched[:count], matches.entry[:count], output)
        if self._context.links:
            self._context.links.add_executions(unmatched[:count], self.matcher.pool, matches.entry[:count], output)
        self._assign_replay_times(rows, matches.entry, clock)
        self.matcher.commit_matches(matches, count, output)
        self.unmatched = unmatched[count:]
        margin = 0 if self.is_full else self._context.watermarks.disorder_ticks
        self.needs_host = any(latest_launch[count : count + 1] + margin >= host.described_until)
        if self.needs_host:
            # These were all launched before the next execution, and no queue is that long.
            self.matcher.drop_oldest(self._capacity, False, "task_never_ran", output)
        return rows

    def enforce_limits(self, stream: str, output: ParserOutput) -> None:
        """Drop the tasks that exceed the limits. Single-use tasks are dropped only after `stream` times out."""
        watermarks = self._context.watermarks
        self.matcher.drop_oldest(MAX_GRAPH_TASKS, True, "pending_limit", output)
        if self.is_full and not len(self.unmatched) and self.is_timed_out(stream):
            reason = "task_never_ran" if watermarks.read_status.complete else "pending_limit"
            self.matcher.drop_oldest(self._capacity, False, reason, output)

    def is_timed_out(self, stream: str) -> bool:
        watermarks = self._context.watermarks
        return watermarks.is_idle(stream) and (watermarks.is_final or not watermarks.read_status.quiet)

    def _is_finalized(self, matches: TaskMatches, latest_launch: Ints, is_full: bool) -> Mask:
        """Return, for each unmatched execution, whether later host records can no longer change its row."""
        host, descriptions, watermarks = self._host, self._context.descriptions, self._context.watermarks
        pool, entry = self.matcher.pool, matches.entry
        is_described = latest_launch < host.undescribed_from
        host_is_past = is_described & (latest_launch < host.described_until)
        is_finalized = matches.in_sequence | (entry >= 0) & host_is_past
        if len(rows := np.flatnonzero(~is_finalized & is_described)):
            is_forced = host_is_past[rows] & is_full
            is_finalized[rows] = self._has_all_tasks(self.unmatched.key[rows], latest_launch[rows], is_forced)
            is_finalized &= ~self._require_host_tasks((entry < 0) & is_described, latest_launch)
        unnamed = ~(descriptions.is_resolved(pool.op) & descriptions.is_resolved(pool.collective))
        if unnamed.any():
            unnamed = take_or_default(unnamed, entry) == 1
            is_finalized &= ~unnamed | watermarks.is_timed_out(latest_launch, NAMES)
            is_truncated = bool(self._context.dictionaries.tails.get(NAMES))
            is_finalized &= ~watermarks.require_records(unnamed, latest_launch, NAMES, is_truncated)
        if (ungrouped := self._scheduled.is_group_missing(pool.role, pool.op, pool.stream)).any():
            ungrouped = take_or_default(ungrouped, entry) == 1
            is_finalized &= ~ungrouped | watermarks.is_timed_out(latest_launch, *COMMUNICATOR_STREAMS)
        return is_finalized

    def _has_all_tasks(self, keys: Ints, latest_launch: Ints, is_forced: Mask) -> Mask:
        """Return, for each execution, whether all of its candidate host tasks have been read."""
        watermarks, matcher = self._context.watermarks, self.matcher
        stream = self._chip.get_stream_id(keys)
        # Graphs and communicators have their own streams, and may be reported late.
        is_stream_resolved = np.isin(stream, [*matcher.launch_counts]) | self._scheduled.is_device_scheduled(keys)
        is_stream_resolved |= watermarks.is_timed_out(latest_launch, GRAPH_TASKS, *COMMUNICATOR_STREAMS)
        if not matcher.roles & (REPLAY | ON_AI_CPU):
            is_stream_resolved |= latest_launch + watermarks.disorder_ticks < self._host.described_until
        is_past = is_forced | (latest_launch < matcher.get_last_launch(stream))
        return is_stream_resolved & (is_past | watermarks.is_complete_until(latest_launch, TASKS))

    def _require_host_tasks(self, has_no_task: Mask, latest_launch: Ints) -> Mask:
        """Return the executions that must wait because the host task stream is truncated.

        A few kernels may have no host task, but not most of those after the last host record.
        """
        watermarks = self._context.watermarks
        after = (latest_launch > watermarks.latest_ticks.get(TASKS, 0)) & (
            self.unmatched.category == TaskCategory.COMPUTE
        )
        is_missing = after & has_no_task
        is_missing &= is_missing.sum() > max(int(after.sum()) // 2, MAX_UNMATCHED_AT_STOP)
        return watermarks.require_records(is_missing, latest_launch, TASKS)

    def _assign_replay_times(self, rows: JoinedRows, entry: Ints, clock: DeviceClock) -> None:
        """Set the launch time of graph tasks in `rows` to that of the latest preceding replay, not of the capture."""
        pool, running = self.matcher.pool, self.pairing.open_starts
        if not self.matcher.roles & (STATIC | REPLAY):
            return
        launches = pool[np.flatnonzero(pool.role & REPLAY)]
        if len(launches):
            keys = np.concatenate([self.unmatched.key, running.key])
            starts = np.concatenate([self.unmatched.start, running.tick])
            replay_rows = np.flatnonzero(np.append(take_or_default(pool.role, entry) & REPLAY, np.ones(len(running))))
            index = KeyTimeIndex(launches.key, launches.time)
            time = take_or_default(
                launches.time, index.find_latest(keys[replay_rows], clock.get_latest_launch(starts[replay_rows]))
            )
            replays = (
                self.replays
                + GraphReplays.from_columns(len(replay_rows), start=starts[replay_rows], time=time)[time > 0]
            )
            self.replays = replays[np.unique(replays.start, return_index=True)[1]]
        static = np.flatnonzero(rows.role & STATIC)
        replay = np.searchsorted(self.replays.start, rows.start[static], "right") - 1
        rows.time[static] = take_or_default(self.replays.time, replay)
        if len(rows):
            finished_count = np.searchsorted(self.replays.start, rows.start[-1])
            self.replays = self.replays[max(finished_count - _RETAINED_REPLAY_COUNT, 0) :]

    def _build_rows(self, executions: TaskExecutions, entry: Ints, output: ParserOutput) -> JoinedRows:
        """Join `executions` with their host tasks at the pool indexes `entry`, which are negative if unmatched.
        Unmatched compute tasks become unattributed rows; device-scheduled and other unmatched tasks are counted as
        dropped.
        """
        pool, context = self.matcher.pool, get_context_id(executions.key)
        is_task = context == WHOLE_TASK
        is_in_range = (take_or_default(pool.first, entry) <= context) & (
            context <= take_or_default(pool.last, entry, -1)
        )
        role = take_or_default(pool.role, entry)
        role &= ~np.where(is_in_range, 0, ROW | MEMBER) & ~np.where(is_task, 0, LAST_MEMBER)
        is_unattributed = is_task & (entry < 0)
        if (
            is_unattributed.any()
            and (scheduled := is_unattributed & self._scheduled.is_device_scheduled(executions.key)).any()
        ):
            self._scheduled.tasks += executions[scheduled]
            count_dropped(scheduled, "device_scheduled_task", output)
            is_unattributed &= ~scheduled
        count_dropped(
            is_unattributed & (executions.category != TaskCategory.COMPUTE), "unattributed_control_task", output
        )
        role[is_unattributed & (executions.category == TaskCategory.COMPUTE)] = ROW

        selected_rows = np.flatnonzero(role & (ROW | MEMBER | LAST_MEMBER))
        rows, entry = JoinedRows(np.empty((JoinedRows.WIDTH, len(selected_rows)), np.int64)), entry[selected_rows]
        if len(pool):
            pool.take_into(entry, rows.data[: TaskMetadata.WIDTH])
        rows.data[TaskMetadata.WIDTH :] = rows.data[:, np.flatnonzero(entry < 0)] = 0
        rows.key[:], rows.role[:] = executions.key[selected_rows], role[selected_rows]
        rows.start[:], rows.end[:] = executions.start[selected_rows], executions.end[selected_rows]
        return rows
