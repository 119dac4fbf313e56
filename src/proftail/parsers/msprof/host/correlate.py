"""Groups host records by launch, and finds each task's launch, node, collective step and graph operator."""

from enum import IntFlag, auto

import numpy as np
from numpy.typing import NDArray

from proftail.common.arrays import mark_run_ends, mark_run_starts, take_or_default
from proftail.parsers.batch import Ints, Mask
from proftail.parsers.columnar.hashing import hash_rows
from proftail.parsers.columnar.interval_index import IntervalIndex, KeyTimeIndex
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof.framing import MAX_TICK
from proftail.parsers.msprof.host.dictionaries import DIRECT_LAUNCH_HASH, NameDictionaries
from proftail.parsers.msprof.host.operands import OperandStore
from proftail.parsers.msprof.host.records import ContextRecords, HostRecords, HostRecordTable, TaskRecords
from proftail.parsers.msprof.layouts import TENSORS_PER_RECORD
from proftail.parsers.msprof.metadata import RunSetup


class TensorLists(ColumnTable):
    launch = IntColumn()
    name = IntColumn()
    key = IntColumn()
    ended = IntColumn()  # The last record is not full, so no further record follows.
    sizes = IntColumn(2)


class LaunchIndex:
    """An index of the currently buffered host records, by enclosing launch.

    Arrays over launches or steps have one extra trailing element, which the index -1 (no match) selects.
    """

    def __init__(self, records: HostRecords, operands: OperandStore) -> None:
        self.records = records
        launches, steps = records.launches, records.steps
        self._steps = IntervalIndex(steps.thread, steps.time, steps.end)
        threads = launches.thread
        if len(steps) and (is_direct := launches.item == DIRECT_LAUNCH_HASH).any():
            # A kernel that a collective launches directly still belongs to the collective's launch.
            threads = np.where(is_direct & (self.find_step(launches) >= 0), -1, threads)
        self._launches = IntervalIndex(threads, launches.time, launches.end)
        self.launch_indexes = {name: self.find_launch(getattr(records, name)) for name in records.LAUNCH_TABLES}
        self.node = self._find_last_record(self.launch_indexes["nodes"])
        self.collective_op = self._find_last_record(self.launch_indexes["collective_ops"])
        self.collective_task = self._find_last_record(self.launch_indexes["collective_tasks"])
        self.tensor_lists = self._build_tensor_lists(operands)
        self.tensor_list = self._find_last_record(self.tensor_lists.launch)
        self.context = self._find_last_record(self.launch_indexes["contexts"])
        self.context_count = self._count_records(self.launch_indexes["contexts"])
        self.step_first, self.step_last = self._compute_step_ranges(records.step_contexts)

    def find_launch(self, table: HostRecordTable) -> Ints:
        return self._launches.find_enclosing(table.thread, table.time)

    def find_step(self, table: HostRecordTable) -> Ints:
        return self._steps.find_enclosing(table.thread, table.time)

    def find_by_name(self, launch: Ints, name: Ints) -> tuple[Mask, Ints, Ints]:
        """Look up operators by `name` in a multi-operator `launch`: return a match mask, nodes and tensor lists."""
        nodes, lists = self.records.nodes, self.tensor_lists
        query_keys, query_times = hash_rows(launch, name), np.zeros_like(name)
        node, tensor_list = (
            KeyTimeIndex(hash_rows(launch_indexes, names), np.zeros_like(names)).find_latest(query_keys, query_times)
            for launch_indexes, names in ((self.launch_indexes["nodes"], nodes.name), (lists.launch, lists.name))
        )
        return (node >= 0) & (self._count_records(self.launch_indexes["nodes"])[launch] > 1), node, tensor_list

    def _find_last_record(self, launch_indexes: Ints) -> Ints:
        """Return the last record index of each launch, or -1. An extra last element is -1, for the launch index -1."""
        last = np.full(len(self.records.launches) + 1, -1)
        np.maximum.at(last, launch_indexes, np.arange(len(launch_indexes)))
        last[-1] = -1
        return last

    def _count_records(self, launch_indexes: Ints) -> Ints:
        return np.bincount(launch_indexes[launch_indexes >= 0], minlength=len(self.records.launches) + 1)

    def _build_tensor_lists(self, operands: OperandStore) -> TensorLists:
        """Combine the tensor records of each launch and name into one list, with its operand key and input and output
        sizes.
        """
        pieces, launch = self.records.pieces, self.launch_indexes["pieces"]
        if not len(pieces):
            return TensorLists()
        if (np.diff(launch[launch >= 0]) < 0).any():  # Records of different threads are interleaved.
            order = np.argsort(launch, kind="stable")
            pieces, launch = pieces[order], launch[order]
        group_columns = (launch, pieces.name, pieces.time)
        starts, ends = np.flatnonzero(mark_run_starts(*group_columns)), np.flatnonzero(mark_run_ends(*group_columns))
        return TensorLists.from_columns(
            len(starts),
            launch=launch[starts],
            name=pieces.name[starts],
            key=operands.combine_pieces(pieces.key, starts),
            ended=pieces.count[ends] < TENSORS_PER_RECORD,
            sizes=np.diff(np.cumsum(pieces.sizes, axis=1).take(ends, axis=1), prepend=0),
        )

    def _compute_step_ranges(self, ranges: ContextRecords) -> tuple[Ints, Ints]:
        """Return the first and last context id of each collective step. An extra last element is an empty range, for
        index -1.
        """
        step = self.find_step(ranges)
        last = np.full(len(self.records.steps) + 1, -1)
        first = np.full_like(last, 0xFFFF)
        np.minimum.at(first, step, ranges.first)
        np.maximum.at(last, step, ranges.last)
        last[-1] = -1
        return first, last

    def get_column(self, name: str, launch: Ints) -> Ints:
        return take_or_default(getattr(self.records.launches, name), launch)


class TaskTrait(IntFlag):
    """Properties of a runtime task type."""

    KERNEL = auto()
    KERNEL_IN_LAUNCH = auto()
    MIX = auto()
    FUSED = auto()  # FFTS+: any number of sub-tasks.
    NO_SUB_TASKS = auto()
    AI_CPU = auto()
    NEVER_RUNS = auto()
    REPLAY = auto()
    LISTED = auto()  # In the run's dictionary.


_TRAITS = {
    "KERNEL_AICPU": TaskTrait.AI_CPU | TaskTrait.NO_SUB_TASKS,
    "KERNEL_MIX_AIC": TaskTrait.MIX,
    "KERNEL_MIX_AIV": TaskTrait.MIX,
    "STARS_COMMON": TaskTrait.KERNEL_IN_LAUNCH | TaskTrait.NO_SUB_TASKS,
    "FFTS_PLUS": TaskTrait.KERNEL_IN_LAUNCH | TaskTrait.FUSED,
    "MODEL_EXECUTE": TaskTrait.REPLAY,
    "MAINTENANCE": TaskTrait.NEVER_RUNS,
    "FLIP_TASK": TaskTrait.NEVER_RUNS,
}


def _get_traits(types: Ints, dictionaries: NameDictionaries) -> NDArray[np.uint16]:
    """Return the `TaskTrait` flags of each runtime task type number in `types`."""
    table = np.bincount(types)
    for number in np.flatnonzero(table).tolist():
        name = dictionaries.get_task_type(number)
        table[number] = (
            _TRAITS.get(name, 0)
            | TaskTrait.KERNEL * name.startswith("KERNEL")
            | TaskTrait.LISTED * (number in dictionaries.task_types)
        )
    return table.astype(np.uint16)[types]


class TaskCorrelation:
    """The launch, node, collective step and graph operator of each task of one stream, as indexes or -1."""

    def __init__(
        self, tasks: TaskRecords, launches: LaunchIndex, setup: RunSetup, dictionaries: NameDictionaries
    ) -> None:
        self.tasks, self.launches, self.setup = tasks, launches, setup
        self._traits = _get_traits(tasks.type, dictionaries)
        self.launch = launches.find_launch(tasks)
        self.launched = self.launch >= 0
        step = launches.find_step(tasks)
        self.in_step = step >= 0
        # A step that spans a whole collective does not apply to a launch that is nested in it.
        start_times = take_or_default(launches.records.steps.time, step), launches.get_column("time", self.launch)
        self.step = np.where(self.launched & (start_times[0] >= start_times[1]), step, -1)
        self.in_collective = self.step >= 0
        self.is_kernel = self.has_trait(TaskTrait.KERNEL) | (
            self.has_trait(TaskTrait.KERNEL_IN_LAUNCH) & self.launched & ~self.in_collective
        )
        self.node = launches.node[self.launch]
        # Its only sub-task has context 0, with or without a context record.
        self.is_mix_kernel = self.has_trait(TaskTrait.MIX) & ~self.in_collective
        self.may_have_sub_tasks = (
            self.launched & ~self.has_trait(TaskTrait.NO_SUB_TASKS) & ~self.is_mix_kernel & setup.chip.has_sub_tasks
        )
        self.graph_op = self._find_graph_ops()
        self.mix_is_typed = dictionaries.has_mix_task_types
        self.lists_graph_ops = "capture_op_info" in dictionaries.task_types.values()

    def has_trait(self, trait: TaskTrait, rows: Ints | slice = slice(None)) -> Mask:
        is_set: Mask = self._traits[rows] & int(trait) != 0
        return is_set

    def _find_graph_ops(self) -> Ints:
        """Return each task's graph operator index, or -1. Only kernels without a launch are looked up, by task id and
        time.
        """
        ops, tasks = self.launches.records.graph_ops, self.tasks
        op = np.full(len(tasks), -1)
        rows = np.flatnonzero(self.is_kernel & ~self.launched)
        if not len(ops) or not len(rows):
            return op
        task_id = self.setup.chip.make_task_id
        index = KeyTimeIndex(ops.device << 32 | task_id(ops.stream, ops.task), ops.time)
        keys = tasks.device[rows] << 32 | task_id(tasks.stream[rows], tasks.task[rows])
        # A recaptured graph may reuse ids. Each task then uses the last record before the next task with its id, or
        # else the last record.
        order = np.lexsort((tasks.time[rows], keys))
        has_successor = keys[order[:-1]] == keys[order[1:]]
        max_times = np.full(len(rows), MAX_TICK)
        max_times[order[:-1][has_successor]] = tasks.time[rows[order[1:][has_successor]]] - 1
        op_indexes = index.find_latest(keys, max_times)
        op[rows] = np.where(op_indexes >= 0, op_indexes, index.find_latest(keys, np.full_like(keys, MAX_TICK)))
        return op
