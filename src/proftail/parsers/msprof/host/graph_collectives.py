"""Infers the collectives inside a captured graph before HCCL has written their launches.

HCCL writes the launches and their steps only when profiling stops. Its other records exist from the start: a node and
an op record at the end of each launch, and a task record just after each step's task. The same launches and steps can
be derived from those.
"""

import numpy as np

from proftail.common.arrays import group_rows, take_or_default
from proftail.parsers.batch import ExecutionKind, Ints, Mask, Op
from proftail.parsers.msprof import files
from proftail.parsers.msprof.enums import COMMUNICATION
from proftail.parsers.msprof.host.completeness import GRAPH_COLLECTIVES, GRAPH_OPS, INFERRED
from proftail.parsers.msprof.host.correlate import TaskCorrelation, TaskTrait
from proftail.parsers.msprof.host.records import CallRecords, HostRecordTable
from proftail.parsers.msprof.layouts import MASTER_STEP
from proftail.parsers.msprof.run_context import RunContext
from proftail.parsers.roles import classify_op

# The maximum time from a collective's last task to its end. A collective that ends later belongs to a graph that has
# not been replayed yet.
_MAX_END_DELAY_SECONDS = 0.1

_Interval = tuple[int, int, int, int, int]  # Thread, begin, end, item and type.


class GraphCollectiveFinder:
    """Infers collectives for the buffered graph tasks. `undecided` marks tasks that may still belong to one."""

    def __init__(self, correlation: TaskCorrelation, context: RunContext) -> None:
        self._correlation, self._watermarks, self._records = (
            correlation,
            context.watermarks,
            correlation.launches.records,
        )
        self._launches: list[_Interval] = []
        self._steps: list[_Interval] = []
        self.undecided = np.zeros(len(correlation.tasks), np.bool_)
        ops = self._records.collective_ops
        self._is_launch_missing = (ops.static == 1) & (correlation.launches.launch_indexes["collective_ops"] < 0)
        if not self._is_launch_missing.any() or not context.watermarks.is_idle(*GRAPH_COLLECTIVES):
            return
        self._dictionaries = context.dictionaries
        self._aiv_step = context.dictionaries.find_hash("AivKernel")
        op_type = take_or_default(self._records.graph_ops.task_type, correlation.graph_op, COMMUNICATION)
        self._is_unassigned = (
            ~correlation.launched & ~correlation.has_trait(TaskTrait.NEVER_RUNS) & (op_type == COMMUNICATION)
        )
        for thread, rows in group_rows(correlation.tasks.thread):
            self._search_thread(thread, rows[np.argsort(correlation.tasks.time[rows], kind="stable")])

    def add_to_records(self) -> bool:
        """Add the inferred launches and steps to the host records, and return whether there were any."""
        for name, intervals in (("launches", self._launches), ("steps", self._steps)):
            thread, time, end, item, kind = np.array(intervals, np.int64).reshape(-1, 5).T
            new = CallRecords.from_columns(len(time), thread=thread, time=time, static=1, end=end, item=item, type=kind)
            setattr(self._records, name, getattr(self._records, name) + new)
        return bool(self._launches)

    def _search_thread(self, thread: int, rows: Ints) -> None:
        """Infer the collectives of `thread`. Each owns the records between the previous one's end and its own."""
        records, times = self._records, self._correlation.tasks.time[rows]
        ops = _sort_graph_rows(records.collective_ops, thread)
        ends = records.collective_ops.time[ops]
        nodes = _sort_graph_rows(records.nodes, thread)
        nodes = nodes[records.nodes.task_type[nodes] == COMMUNICATION]
        marks = records.collective_tasks.time[_sort_graph_rows(records.collective_tasks, thread)]
        task_bounds, node_bounds, mark_bounds = (
            np.searchsorted(values, np.append(0, ends), "right") for values in (times, records.nodes.time[nodes], marks)
        )
        is_near = ends - times[task_bounds[1:] - 1] < _MAX_END_DELAY_SECONDS * self._watermarks.ticks_per_second
        for index in np.flatnonzero(self._is_launch_missing[ops] & (np.diff(task_bounds) > 0) & is_near):
            tasks, collective_nodes, collective_marks = (
                values[bounds[index] : bounds[index + 1]]
                for values, bounds in ((rows, task_bounds), (nodes, node_bounds), (marks, mark_bounds))
            )
            if not len(collective_nodes) or not len(collective_marks):  # As at level 0, the launch record is required.
                self._await_launch(tasks)
            else:
                is_complete = ends[index] < times[-1] or self._watermarks.is_idle(files.GRAPH_TASKS)
                self._add_collective(thread, tasks, collective_nodes, collective_marks, int(ends[index]), is_complete)

    def _await_launch(self, tasks: Ints) -> None:
        """Require the launch records of the unassigned `tasks`, and mark them as undecided unless the run is final."""
        is_unassigned, times = self._is_unassigned[tasks], self._correlation.tasks.time[tasks]
        self._watermarks.require_records(is_unassigned, times, files.to_unaging_stream(files.API))
        self.undecided[tasks[is_unassigned]] = not self._watermarks.is_final

    def _add_collective(self, thread: int, tasks: Ints, nodes: Ints, marks: Ints, end: int, is_complete: bool) -> None:
        """Infer one collective's launch and steps from its `tasks`, `nodes` and task record times `marks`."""
        correlation, table = self._correlation, self._records.nodes
        times = correlation.tasks.time[tasks]
        indexes = np.unique(np.searchsorted(times, marks, "right") - 1)
        indexes = indexes[(indexes >= 0) & self._is_unassigned[tasks[indexes]]]
        steps = tasks[indexes]
        is_kernel = correlation.has_trait(TaskTrait.KERNEL, steps)
        if not (is_complete or len(steps) == len(marks)) or self._may_be_compute(steps[is_kernel]):
            self.undecided[tasks[self._is_unassigned[tasks]]] = True
            return
        if len(steps) < 2 and not correlation.has_trait(TaskTrait.KERNEL | TaskTrait.FUSED, steps).any():
            return
        # A step extends to the next task, so that it contains the context records of its sub-tasks.
        begins, stops = times[indexes], np.append(times[1:] - 1, end)[indexes]
        names = np.where(is_kernel, self._aiv_step or correlation.tasks.binary[steps], 0)
        types = MASTER_STEP + (correlation.tasks.stream[steps] != correlation.tasks.stream[steps[0]])
        self._steps += zip([thread] * len(steps), begins, stops, names, types, strict=True)
        self._launches.append((thread, begins[0], end, table.name[nodes[-1]], INFERRED))
        on_ai_cpu = times[correlation.has_trait(TaskTrait.AI_CPU, tasks) & self._is_unassigned[tasks]]
        for node in nodes[:-1]:  # The launch of the collective's own kernel is nested in its launch.
            if len(earlier := on_ai_cpu[on_ai_cpu <= table.time[node]]):
                self._launches.append((thread, earlier[-1], table.time[node], table.name[node], INFERRED))

    def _may_be_compute(self, kernels: Ints) -> bool:
        """Return whether later records may still identify `kernels` as something other than HCCL kernels."""
        binaries = map(self._dictionaries.get_name, self._correlation.tasks.binary[kernels].tolist())
        kinds = (classify_op(Op(ExecutionKind.KERNEL, binary)).kind for binary in binaries)
        is_ambiguous = any(kind == ExecutionKind.KERNEL or not self._aiv_step for kind in kinds)
        return is_ambiguous and not self._watermarks.is_idle(files.NAMES, files.GRAPH_TASKS, *GRAPH_OPS)


def _sort_graph_rows(table: HostRecordTable, thread: int) -> Ints:
    """Return the indexes of the graph records of `thread` in `table`, sorted by time."""
    is_selected: Mask = (table.thread == thread) & (table.static == 1)
    rows = np.flatnonzero(is_selected)
    return rows[np.argsort(table.time[rows], kind="stable")]
