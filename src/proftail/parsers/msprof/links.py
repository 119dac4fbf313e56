"""Joins `hccl_info` records to the executions of their tasks. Only `report` enables it, so it has no stored state."""

from collections.abc import Sequence

import numpy as np

from proftail.common.arrays import Ints, Mask, take_or_default
from proftail.parsers import transfers
from proftail.parsers.base import Diagnostic, ParserOutput
from proftail.parsers.columnar.hashing import hash_rows
from proftail.parsers.columnar.interval_index import KeyTimeIndex
from proftail.parsers.columnar.table import IntColumn
from proftail.parsers.msprof.chips.base import WHOLE_TASK, make_task_key
from proftail.parsers.msprof.device.executions import JoinedRows, TaskExecutions
from proftail.parsers.msprof.host.correlate import TaskCorrelation, TaskTrait
from proftail.parsers.msprof.host.task_metadata import TaskEntries
from proftail.parsers.msprof.metadata import DeviceClock
from proftail.parsers.transfers import LINK_TASK_LIMIT, MAX_LINK_TASKS, LinkTasks, Transfers


class _TaskDescriptions(LinkTasks):
    key = IntColumn()  # From `_hash_tasks`.
    static = IntColumn()


class LinkJoin:
    """Buffers the tasks of one run's collectives, from their launch until their collective is emitted."""

    def __init__(self) -> None:
        self._descriptions = _TaskDescriptions()
        self._executed = LinkTasks()  # `row` is the collective's id, and the times are device ticks.

    def describe_tasks(self, correlation: TaskCorrelation, is_selected: Mask, output: ParserOutput) -> None:
        """Assign each link record to a selected task of the collective step that contains it."""
        tasks, records = correlation.tasks, correlation.launches.records.link_tasks
        candidates = np.flatnonzero(correlation.in_collective & ~correlation.has_trait(TaskTrait.NEVER_RUNS))
        if not len(records) or not len(candidates):
            return
        steps, times = correlation.step[candidates], tasks.time[candidates]
        record_steps = correlation.launches.find_step(records)
        preceding = KeyTimeIndex(steps, times).find_latest(record_steps, records.time)
        following = KeyTimeIndex(steps, -times).find_latest(record_steps, -records.time)
        rows = take_or_default(candidates, np.where(preceding >= 0, preceding, following), -1)
        has_task = take_or_default(is_selected, rows) == 1
        records, tasks = records[has_task], tasks[rows[has_task]]
        launches = correlation.launches.records.launches[correlation.launch[rows[has_task]]]
        task_ids = correlation.setup.chip.make_task_id(tasks.stream, tasks.task)
        keys = make_task_key(task_ids, np.minimum(records.context, WHOLE_TASK))
        collective_ids = hash_rows(launches.thread, launches.time)
        names = ("plane", "local_index", "remote_index", "size_bytes", "link_type", "is_copy", "is_payload")
        self._descriptions += _TaskDescriptions.from_columns(
            len(records),
            row=collective_ids,
            key=_hash_tasks(keys, tasks.time, collective_ids),
            static=tasks.static,
            **{name: getattr(records, name) for name in names},
        )
        self._descriptions = _enforce_limit(self._descriptions, output)

    def add_executions(self, executions: TaskExecutions, pool: TaskEntries, entry: Ints, output: ParserOutput) -> None:
        """Add the `executions` that have a link record. `entry` has the index of each one's task in `pool`, or -1."""
        descriptions, rows = self._descriptions, np.flatnonzero(take_or_default(pool.collective_id, entry))
        if not len(descriptions) or not len(rows):
            return
        keys = _hash_tasks(executions.key[rows], pool.time[entry[rows]], pool.collective_id[entry[rows]])
        indexes = KeyTimeIndex(descriptions.key, np.zeros_like(descriptions.key)).find_latest(keys, np.zeros_like(keys))
        rows, indexes = rows[indexes >= 0], indexes[indexes >= 0]
        tasks = LinkTasks(descriptions.data[: LinkTasks.WIDTH, indexes])
        tasks.start[:], tasks.end[:] = executions.start[rows], executions.end[rows]
        self._executed = _enforce_limit(self._executed + tasks, output)
        is_retained = np.ones(len(descriptions), np.bool_)
        is_retained[indexes] = descriptions.static[indexes]
        self._descriptions = descriptions[is_retained]

    def pop_transfers(self, rows: JoinedRows, op_names: Sequence[str], op: Ints, clock: DeviceClock) -> Transfers:
        """Remove the tasks of the collectives among `rows`, and return their transfers. `op` indexes `op_names`."""
        executed, collectives = self._executed, np.flatnonzero(rows.replay)
        keys, ends = rows.collective_id[collectives], rows.end[collectives]
        indexes = transfers.find_collectives(keys, ends, executed.row, executed.start)
        tasks, self._executed = executed[np.flatnonzero(indexes >= 0)], executed[indexes < 0]
        tasks.row[:] = collectives[indexes[indexes >= 0]]
        duration_ns = clock.get_duration_ns(tasks.start, tasks.end)
        tasks.start[:] = clock.to_unix_ns(tasks.start)
        tasks.end[:] = tasks.start + duration_ns
        return transfers.extract_transfers(tasks, transfers.mark_point_to_point(op_names)[op])


def _hash_tasks(keys: Ints, launch_ticks: Ints, collective_ids: Ints) -> Ints:
    """Return an id for each task or sub-task that is unique in the run, although `keys` wrap around."""
    return hash_rows(keys, launch_ticks, collective_ids)


def _enforce_limit[T: LinkTasks](table: T, output: ParserOutput) -> T:
    """Return the last `MAX_LINK_TASKS` rows of `table`, and report in `output` if any were dropped."""
    if (excess := len(table) - MAX_LINK_TASKS) <= 0:
        return table
    message = f"links are incomplete, because more than {MAX_LINK_TASKS:,} tasks of collectives waited for a join"
    output.diagnostics.append(Diagnostic(LINK_TASK_LIMIT, message))
    return table[excess:]
