"""The host side of the join: reads the host streams in lockstep, and builds each task's entry once."""

from collections.abc import Iterator

import numpy as np

from proftail.common.arrays import count_leading_true, group_rows
from proftail.parsers.base import CHUNK_BYTES, ParserOutput
from proftail.parsers.batch import Ints, Mask
from proftail.parsers.columnar.table import ColumnTable
from proftail.parsers.msprof import files
from proftail.parsers.msprof.files import GRAPH_TASKS, TASKS, to_unaging_stream
from proftail.parsers.msprof.framing import MAX_TICK
from proftail.parsers.msprof.host.calls import HostCallAggregator
from proftail.parsers.msprof.host.completeness import TaskCompleteness
from proftail.parsers.msprof.host.correlate import LaunchIndex, TaskCorrelation
from proftail.parsers.msprof.host.graph_collectives import GraphCollectiveFinder
from proftail.parsers.msprof.host.records import HostRecords, HostRecordTable, TaskRecords
from proftail.parsers.msprof.host.task_metadata import TaskEntries, build_entries
from proftail.parsers.msprof.metadata import RunSetup
from proftail.parsers.msprof.run_context import RunContext
from proftail.parsers.state import Stateful

MAX_GRAPH_TASKS = 1 << 19  # They must stay in memory, because any of them may run next.
_RECORDS_PER_TASK = 8

# Streams that are written in launch order, with their table and read size. The sizes are chosen so that each read
# covers about the same number of tasks.
_LOCKSTEP_STREAMS = {
    files.API: ("launches", 2 << 20),
    files.NODES: ("nodes", 1 << 20),
    files.TENSORS: ("pieces", 4 << 20),
    files.CONTEXTS: ("contexts", 1 << 20),
    to_unaging_stream(files.CONTEXTS): ("contexts", 1 << 20),
    files.COLLECTIVE_OPS: ("collective_ops", 1 << 18),
    files.COLLECTIVE_TASKS: ("collective_tasks", 2 << 20),
}
# Records that no task has used are retained for graph tasks, which are reported later.
_MAX_UNUSED_RECORDS = 8192


class HostReader(Stateful):
    """Buffers host records, and converts each task to an entry once its records are complete."""

    SAVED = ("records", "described_until")

    def __init__(self, context: RunContext) -> None:
        calls = HostCallAggregator(context.dictionaries)
        self.records = HostRecords(context.operands, context.watermarks, calls, context.links is not None)
        self.described_until = 0
        self._context, self._watermarks = context, context.watermarks
        self._min_batch_tasks = context.tasks_per_read // 4
        self._awaited: set[str] = set()

    @property
    def pending_count(self) -> int:
        return len(self.records.tasks) + len(self.records.graph_tasks)

    @property
    def buffered_bytes(self) -> int:
        tables = (value for value in vars(self.records).values() if isinstance(value, ColumnTable))
        return sum(table.nbytes for table in tables)

    @property
    def undescribed_from(self) -> int:
        """The host tick of the earliest task that has been read but not described."""
        queues = (self.records.tasks, self.records.graph_tasks)
        if not self._watermarks.is_drained(GRAPH_TASKS):
            return 0
        return min(int(tasks.time.min(initial=MAX_TICK)) for tasks in queues)

    @property
    def has_more(self) -> bool:
        """Whether further reads will describe more tasks."""
        return not self._watermarks.is_drained(TASKS) or any(self._find_lagging_streams())

    def get_read_size(self, stream: str, take_tasks: bool) -> int:
        """Return how many bytes to read from the host `stream`, which has unread data."""
        records, is_awaited = self.records, stream in self._awaited
        if stream == TASKS:
            has_capacity = take_tasks and len(records.tasks) < self._min_batch_tasks
            return self._context.tasks_per_read * 64 * (has_capacity or is_awaited)
        if stream not in _LOCKSTEP_STREAMS:
            return CHUNK_BYTES
        table, size = _LOCKSTEP_STREAMS[stream]
        # When no tasks remain, read ahead a little, or to the end if no more tasks will arrive.
        caught_up = self._watermarks.read_status.unread_bytes.get(TASKS, 0) <= self._context.tasks_per_read * 16
        has_capacity = len(getattr(records, table)) < self._context.tasks_per_read // 2
        finishing = self._watermarks.read_status.quiet and self._watermarks.is_drained(TASKS)
        should_read_ahead = (caught_up and has_capacity) or finishing
        return size * (is_awaited or should_read_ahead or stream in self._find_lagging_streams())

    def describe_tasks(self, setup: RunSetup, is_needed: bool, output: ParserOutput) -> TaskEntries:
        """Return entries for the tasks whose records are complete, in launch order.

        Each call has a fixed cost of milliseconds, so tasks accumulate to a minimum batch unless `is_needed`.
        """
        records = self.records
        self._awaited = set()
        if any(self._find_lagging_streams()):
            return TaskEntries()
        parts = []
        if self.pending_count >= (1 if is_needed else self._min_batch_tasks):
            launches = LaunchIndex(records, self._context.operands)
            undecided = np.zeros(0, np.bool_)
            if len(records.graph_tasks):
                correlation = TaskCorrelation(records.graph_tasks, launches, setup, self._context.dictionaries)
                collectives = GraphCollectiveFinder(correlation, self._context)
                undecided = collectives.undecided
                if collectives.add_to_records():
                    launches = LaunchIndex(records, self._context.operands)
            is_finished = np.zeros(len(records.launches) + 1, np.bool_)
            for queue, max_count in (("graph_tasks", count_leading_true(~undecided)), ("tasks", len(records.tasks))):
                if len(tasks := getattr(records, queue)):
                    correlation = TaskCorrelation(tasks, launches, setup, self._context.dictionaries)
                    is_selected = self._select_ready_tasks(correlation, max_count)
                    if is_selected.any():
                        parts.append(build_entries(correlation, is_selected, self._context.descriptions, output))
                        if self._context.links:
                            self._context.links.describe_tasks(correlation, is_selected, output)
                        is_finished[:-1] |= self._mark_used_records(correlation, is_selected)
                        setattr(records, queue, tasks[~is_selected])
            records.launches = records.launches[~is_finished[:-1]]
            for name, launch_indexes in launches.launch_indexes.items():
                setattr(records, name, getattr(records, name)[~is_finished[launch_indexes]])
        self._enforce_limits(output)
        return TaskEntries.concatenate_tables(parts)

    def get_operand_keys(self) -> Iterator[Ints]:
        yield self.records.pieces.key
        yield self.records.graph_ops.operands

    def _find_lagging_streams(self) -> Iterator[str]:
        """Yield the streams with unread records that the buffered tasks may need."""
        tasks, latest_ticks = self.records.tasks, self._watermarks.latest_ticks
        for stream in _LOCKSTEP_STREAMS if len(tasks) else ():
            if not self._watermarks.is_drained(stream) and latest_ticks.get(stream, 0) < tasks.time[-1]:
                yield stream

    def _select_ready_tasks(self, correlation: TaskCorrelation, max_count: int) -> Mask:
        """Return a mask of the leading ready tasks, at most `max_count`. Matching depends on their order."""
        completeness, times = TaskCompleteness(correlation, self._watermarks), correlation.tasks.time
        count = min(count_leading_true(completeness.ready), max_count)
        self._awaited |= completeness.awaited
        if not correlation.tasks.static[0]:
            self.described_until = int(times[count - 1]) if count else self.described_until
            if not self._watermarks.is_older_than_lag(times[count : count + 1]).all():
                self._awaited.add(TASKS)  # Later tasks can prove that its records will not arrive.
        return np.arange(len(times)) < count

    def _mark_used_records(self, correlation: TaskCorrelation, is_selected: Mask) -> Mask:
        """Mark the records that the selected tasks used, and return a mask of the launches that are finished."""
        launches, tasks = self.records.launches, correlation.tasks
        usage_marker = 1 + tasks.static[0]
        launches.claimed[correlation.launch[is_selected & correlation.launched]] = usage_marker
        self.records.graph_ops.claimed[correlation.graph_op[is_selected & (correlation.graph_op >= 0)]] = 1
        is_finished = np.zeros(len(launches), np.bool_)
        times = tasks.time[is_selected]
        last = {thread: times[rows[-1]] for thread, rows in group_rows(tasks.thread[is_selected])}
        for thread, rows in group_rows(launches.thread):
            is_finished[rows] = launches.end[rows] < last.get(thread, 0)
        is_finished[correlation.launch[~is_selected & correlation.launched]] = False
        is_finished &= launches.claimed == usage_marker
        return is_finished

    def _enforce_limits(self, output: ParserOutput) -> None:
        """Drop old unused records, and the oldest records of any table that exceeds its limit."""
        records = self.records
        for name in (*records.LAUNCH_TABLES, "launches", "models", "graph_ops", "graph_tasks"):
            table: ColumnTable = getattr(records, name)
            if len(table) <= _MAX_UNUSED_RECORDS:
                continue
            if isinstance(table, HostRecordTable) and not isinstance(table, TaskRecords):
                is_expired = (table.time < self.described_until) & (table.static == 0)
                table = table[~is_expired | (np.cumsum(is_expired[::-1])[::-1] <= _MAX_UNUSED_RECORDS)]
            reserved_count = _RECORDS_PER_TASK * len(records.tasks)
            excess = len(table) - reserved_count - max(self._context.max_pending, MAX_GRAPH_TASKS)
            if excess > 0:
                output.dropped_records["pending_limit"] += excess
            setattr(records, name, table[max(excess, 0) :])
