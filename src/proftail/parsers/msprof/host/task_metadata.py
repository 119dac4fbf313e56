"""Builds one entry for each host task, with all the metadata that its executions need."""

from typing import Final

import numpy as np

from proftail.common.arrays import enumerate_runs, take_or_default
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Ints, Mask
from proftail.parsers.columnar.hashing import hash_rows
from proftail.parsers.columnar.interval_index import IntervalIndex
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof.chips.base import CONTEXT_BITS, WHOLE_TASK, make_task_key
from proftail.parsers.msprof.enums import MIX_AIC, MIX_AIV
from proftail.parsers.msprof.host.correlate import LaunchIndex, TaskCorrelation, TaskTrait
from proftail.parsers.msprof.host.op_registry import DescriptionKind, DescriptionTable, OpRegistry
from proftail.parsers.msprof.layouts import MASTER_STEP, NONE

MAX_SUB_TASKS = 1 << 19  # The limit for one read of the task stream.

# The bits of an entry's role.
ROW: Final = 1  # Its executions become rows.
MEMBER: Final = 2  # Its executions determine a collective's start and end.
LAST_MEMBER: Final = 4
ON_AI_CPU: Final = 8
STATIC: Final = 16  # A graph's task, which may run any number of times.
REPLAY: Final = 32  # It starts a graph.


class TaskMetadata(ColumnTable):
    """The columns that an execution inherits from its host task."""

    key = IntColumn()
    role = IntColumn()
    stream = IntColumn()
    op = IntColumn()  # An id in `OpRegistry`.
    operands = IntColumn()
    blocks = IntColumn()  # The block count, with the mix block count in the upper half.
    sizes = IntColumn(2)
    model = IntColumn()
    collective = IntColumn()  # An id in `OpRegistry`.
    collective_id = IntColumn()  # Identifies the collective call that the task belongs to.
    time = IntColumn()  # The host tick of its launch.


class TaskEntries(TaskMetadata):
    device = IntColumn()
    position = IntColumn()  # The task's sequence number on its stream.
    first = IntColumn()  # The range of context ids whose executions are counted.
    last = IntColumn()


def _decode_block_counts(field: Ints) -> Ints:
    blocks = field & 0xFFFF
    return blocks | (blocks * (field >> 16) & 0x7FFFFFFF) << 32


def build_entries(
    correlation: TaskCorrelation, is_selected: Mask, op_registry: OpRegistry, output: ParserOutput
) -> TaskEntries:
    """Return one entry for each selected task, followed by one for each of its sub-tasks if it has several."""
    tasks, launches = correlation.tasks, correlation.launches
    entries = TaskEntries.from_columns(
        len(tasks),
        key=make_task_key(correlation.setup.chip.make_task_id(tasks.stream, tasks.task)),
        role=ROW * correlation.is_kernel | ON_AI_CPU * correlation.has_trait(TaskTrait.AI_CPU) | STATIC * tasks.static,
        stream=tasks.stream,
        model=NONE,
        time=tasks.time,
        device=tasks.device,
        first=WHOLE_TASK,
        last=WHOLE_TASK,
    )
    descriptions = DescriptionTable.from_columns(
        len(tasks),
        form=np.where(correlation.launched, DescriptionKind.NAME_ONLY, DescriptionKind.BINARY_ONLY),
        name=np.where(correlation.launched, launches.get_column("item", correlation.launch), tasks.binary),
        binary=tasks.binary,
        runtime_type=tasks.type,
    )
    entries.role[correlation.has_trait(TaskTrait.REPLAY)] |= REPLAY
    if correlation.setup.level:
        _apply_nodes(launches, correlation.node, entries, descriptions)
    _apply_tensors(launches, launches.tensor_list[correlation.launch], entries)
    _apply_graph_ops(correlation, entries, descriptions)
    _set_models(correlation, entries)
    has_sub_tasks = _set_contexts(correlation, entries, descriptions)
    if correlation.in_collective.any():
        _set_collectives(correlation, entries, descriptions, op_registry, output)
    rows_with_blocks = np.flatnonzero(tasks.blocks >= 0)
    entries.blocks[rows_with_blocks] = tasks.blocks[rows_with_blocks]
    # Every task needs an entry to match its execution, but only kernels need a description.
    descriptions.data[:, np.flatnonzero(~correlation.is_kernel)] = 0
    entries.op[:] = op_registry.intern_descriptions(descriptions, output)
    is_included = is_selected & ~correlation.has_trait(TaskTrait.NEVER_RUNS)
    if (has_sub_tasks & is_included).any():
        return _expand_sub_tasks(correlation, has_sub_tasks, is_included, entries, descriptions, op_registry, output)
    return entries[is_included]


def _apply_nodes(launches: LaunchIndex, node: Ints, entries: TaskEntries, descriptions: DescriptionTable) -> None:
    """Set the form, op type, task type and flag in `descriptions`, and the blocks in `entries`, from each task's `node`
    index.
    """
    nodes = launches.records.nodes
    descriptions.form[:] = np.where(
        node >= 0, DescriptionKind.DYNAMIC + take_or_default(nodes.static, node), descriptions.form
    )
    descriptions.op_type[:] = take_or_default(nodes.op_type, node)
    descriptions.task_type[:] = take_or_default(nodes.task_type, node)
    descriptions.op_flag[:] = take_or_default(nodes.op_flag, node)
    entries.blocks[:] = take_or_default(_decode_block_counts(nodes.blocks), node)


def _apply_tensors(launches: LaunchIndex, tensor_list: Ints, entries: TaskEntries) -> None:
    """Set the operand keys and the input and output sizes of `entries` from each task's `tensor_list` index."""
    if not len(lists := launches.tensor_lists):
        return
    entries.operands[:] = take_or_default(lists.key, tensor_list)
    for side in (0, 1):
        entries.sizes[side] = take_or_default(lists.sizes[side], tensor_list)


def _apply_graph_ops(correlation: TaskCorrelation, entries: TaskEntries, descriptions: DescriptionTable) -> None:
    """Overwrite `entries` and `descriptions` with the fields of the graph operator, for the tasks that have one."""
    rows = np.flatnonzero(correlation.graph_op >= 0)
    ops = correlation.launches.records.graph_ops[correlation.graph_op[rows]]
    descriptions.name[rows], entries.model[rows] = ops.name, ops.model
    descriptions.form[rows], descriptions.task_type[rows] = DescriptionKind.NAME_ONLY, ops.task_type
    if correlation.setup.level:
        descriptions.form[rows], descriptions.op_type[rows] = DescriptionKind.STATIC, ops.op_type
        descriptions.op_flag[rows] = ops.op_flag != 0
        entries.blocks[rows] = _decode_block_counts(ops.blocks)
    entries.operands[rows], entries.sizes[:, rows] = ops.operands, ops.sizes


def _set_models(correlation: TaskCorrelation, entries: TaskEntries) -> None:
    """Set `entries.model` from the task's graph stream, or preferably from the model call that encloses its launch."""
    tasks, records = correlation.tasks, correlation.launches.records
    if records.graph_streams:
        streams, indexes = np.unique(tasks.device << 16 | tasks.stream, return_inverse=True)
        model_ids = np.array([records.graph_streams.get(stream_key, NONE) for stream_key in streams.tolist()])
        entries.model[correlation.launched] = model_ids[indexes[correlation.launched]]
    if len(models := records.get_model_intervals()):
        model = IntervalIndex(models.thread, models.time, models.end).find_enclosing(tasks.thread, tasks.time)
        entries.model[model >= 0] = models.item[model[model >= 0]] & NONE


def _set_contexts(correlation: TaskCorrelation, entries: TaskEntries, descriptions: DescriptionTable) -> Mask:
    """Set the context range of tasks that one sub-task times, and return a mask of those with several."""
    launches = correlation.launches
    typed_mix = (descriptions.task_type == MIX_AIC) | (descriptions.task_type == MIX_AIV)
    is_mix = np.where(correlation.graph_op >= 0, typed_mix, correlation.is_mix_kernel)
    implied = np.flatnonzero(is_mix & correlation.setup.chip.has_sub_tasks)
    entries.first[implied] = entries.last[implied] = 0
    eligible = correlation.may_have_sub_tasks & correlation.is_kernel
    count = launches.context_count[correlation.launch] * eligible
    rows = np.flatnonzero(count == 1)
    context_ids = launches.records.contexts.first[launches.context[correlation.launch[rows]]]
    entries.first[rows] = entries.last[rows] = context_ids
    return count > 1


def _set_collectives(
    correlation: TaskCorrelation,
    entries: TaskEntries,
    descriptions: DescriptionTable,
    op_registry: OpRegistry,
    output: ParserOutput,
) -> None:
    """Set the collective, role and context range of each task that belongs to a collective."""
    launches, records = correlation.launches, correlation.launches.records
    rows = np.flatnonzero(correlation.in_collective & ~correlation.has_trait(TaskTrait.NEVER_RUNS))
    launch, step = correlation.launch[rows], correlation.step[rows]
    op, task = launches.collective_op[launch], launches.collective_task[launch]
    group = take_or_default(records.collective_ops.group, op)
    collective_descriptions = DescriptionTable.from_columns(
        len(rows),
        form=DescriptionKind.COLLECTIVE,
        name=descriptions.name[rows],
        op_type=descriptions.op_type[rows],
        group=np.where(op >= 0, group, take_or_default(records.collective_tasks.group, task)),
    )
    entries.collective[rows] = op_registry.intern_descriptions(collective_descriptions, output)
    entries.collective_id[rows] = hash_rows(records.launches.thread[launch], records.launches.time[launch])
    entries.sizes[0, rows], entries.sizes[1, rows] = take_or_default(records.collective_ops.payload, op), 0
    described = [descriptions.form[rows] == form for form in (DescriptionKind.DYNAMIC, DescriptionKind.STATIC)]
    forms = [DescriptionKind.DYNAMIC_IN_COLLECTIVE, DescriptionKind.STATIC_IN_COLLECTIVE]
    descriptions.form[rows] = np.select(described, forms, DescriptionKind.IN_COLLECTIVE)
    descriptions.name[rows] = records.steps.item[step]

    has_range = correlation.has_trait(TaskTrait.FUSED)[rows] & (launches.step_last[step] >= 0)
    entries.first[rows[has_range]] = launches.step_first[step[has_range]]
    entries.last[rows[has_range]] = launches.step_last[step[has_range]]
    members = rows[records.steps.type[step] == MASTER_STEP]
    entries.role[members] |= MEMBER
    _, from_end = np.unique(correlation.launch[members[::-1]], return_index=True)
    entries.role[members[::-1][from_end]] |= LAST_MEMBER


def _expand_sub_tasks(
    correlation: TaskCorrelation,
    has_sub_tasks: Mask,
    is_included: Mask,
    entries: TaskEntries,
    descriptions: DescriptionTable,
    op_registry: OpRegistry,
    output: ParserOutput,
) -> TaskEntries:
    """Return the included `entries`, each followed by entries for its sub-tasks, in launch order."""
    launches, parents = correlation.launches, np.flatnonzero(has_sub_tasks & is_included)
    count = launches.context_count[correlation.launch[parents]]
    fits = np.cumsum(count) <= MAX_SUB_TASKS
    if not fits.all():  # These are timed as whole tasks.
        output.dropped_records["pending_limit"] += int(count[~fits].sum())
        parents, count = parents[fits], count[fits]
    order = np.argsort(launches.launch_indexes["contexts"], kind="stable")
    first = np.searchsorted(launches.launch_indexes["contexts"][order], correlation.launch[parents])
    contexts = launches.records.contexts[order[np.repeat(first, count) + enumerate_runs(count)]]
    parent = np.repeat(parents, count)
    sub_entries, sub_descriptions = entries[parent], descriptions[parent]
    sub_entries.key[:] = make_task_key(sub_entries.key >> CONTEXT_BITS, contexts.first)
    sub_entries.first[:] = sub_entries.last[:] = contexts.first
    sub_entries.role[:] &= ~LAST_MEMBER

    launch = correlation.launch[parent]
    has_name, node, tensor_list = launches.find_by_name(launch, contexts.name)
    if has_name.any():
        node = np.where(has_name, node, launches.node[launch])
        tensor_list = np.where(has_name, tensor_list, launches.tensor_list[launch])
        _apply_nodes(launches, node, sub_entries, sub_descriptions)
        _apply_tensors(launches, tensor_list, sub_entries)
        sub_descriptions.name[has_name] = contexts.name[has_name]
        sub_entries.op[:] = op_registry.intern_descriptions(sub_descriptions, output)
    entries.role[parents] &= ~(ROW | MEMBER)
    in_launch_order = np.argsort(np.concatenate([np.flatnonzero(is_included), parent]), kind="stable")
    return (entries[is_included] + sub_entries)[in_launch_order]
