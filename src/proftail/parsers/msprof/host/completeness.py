"""Determines which host tasks have all the records that can describe them."""

from collections.abc import Iterator, Sequence

import numpy as np

from proftail.common.arrays import group_rows, take_or_default
from proftail.parsers.batch import Ints, Mask
from proftail.parsers.msprof import files
from proftail.parsers.msprof.enums import COMMUNICATION, MIX_AIC, MIX_AIV
from proftail.parsers.msprof.files import to_unaging_stream
from proftail.parsers.msprof.host.correlate import TaskCorrelation, TaskTrait
from proftail.parsers.msprof.host.dictionaries import DIRECT_LAUNCH_HASH
from proftail.parsers.msprof.host.records import HostRecordTable
from proftail.parsers.msprof.watermarks import StreamWatermarks

# The runtime writes GRAPH_OPS at a graph's first replay. HCCL writes GRAPH_COLLECTIVES at the start.
GRAPH_OPS = to_unaging_stream(files.PADDED_GRAPH_OPS), to_unaging_stream(files.VARIABLE_GRAPH_OPS)
GRAPH_COLLECTIVES = [*map(to_unaging_stream, (files.API, files.NODES, files.COLLECTIVE_OPS, files.COLLECTIVE_TASKS))]
INFERRED = -1  # The type of an inferred launch, whose tasks have all been read.


class TaskCompleteness:
    """A task is `ready` when each record that can describe it has been read or is known not to arrive."""

    def __init__(self, correlation: TaskCorrelation, watermarks: StreamWatermarks) -> None:
        self._correlation, self._watermarks = correlation, watermarks
        self._launches, self._records = correlation.launches, correlation.launches.records
        self.awaited: set[str] = set()  # The streams that need further reading.
        typed = correlation.has_trait(TaskTrait.LISTED) | watermarks.is_timed_out(correlation.tasks.time, files.TYPES)
        described = self._is_launch_complete() & self._is_operator_complete() & self._is_collective_complete()
        self.ready = typed & (described | correlation.has_trait(TaskTrait.NEVER_RUNS))
        if (not self.ready.all() or watermarks.read_status.quiet) and not watermarks.is_final:
            for stream, is_missing in self._find_missing_records():
                self.ready &= ~watermarks.require_records(is_missing, correlation.tasks.time, stream)

    def _find_missing_records(self) -> Iterator[tuple[str, Mask]]:
        """Yield each stream with a mask of the tasks that would be misnamed if its end were missing."""
        correlation, launches, tasks = self._correlation, self._launches, self._correlation.tasks

        def is_after_stream(stream: str) -> Mask:
            return tasks.time > self._watermarks.latest_ticks.get(stream, 0)

        if tasks.static[0]:
            # A release that describes a graph's kernels omits only a few of them.
            is_undescribed = correlation.is_kernel & ~correlation.launched & (correlation.graph_op < 0)
            hccl_kernel_count = self._records.collective_ops.static.sum()  # HCCL's kernels have no graph op record.
            has_both = all(self._watermarks.consumed_bytes.get(stream) for stream in GRAPH_OPS)
            is_expected = correlation.lists_graph_ops and correlation.setup.level and not has_both
            if is_expected and 10 * (is_undescribed.sum() - hccl_kernel_count) > correlation.is_kernel.sum() + 10:
                yield to_unaging_stream(files.PADDED_GRAPH_OPS), is_undescribed
            return
        if not self._watermarks.consumed_bytes.get(files.TYPES):
            yield files.TYPES, correlation.is_kernel
        needs_launch = correlation.is_kernel | correlation.in_step
        yield files.API, needs_launch & ~correlation.launched & is_after_stream(files.API)
        if correlation.setup.level:
            is_node_missing = needs_launch & correlation.launched & (correlation.node < 0)
            is_node_missing &= launches.get_column("item", correlation.launch) != DIRECT_LAUNCH_HASH
            yield files.NODES, is_node_missing & is_after_stream(files.NODES)
        is_mix = correlation.may_have_sub_tasks & correlation.has_trait(TaskTrait.MIX)
        unwritten = is_after_stream(files.CONTEXTS) & is_after_stream(to_unaging_stream(files.CONTEXTS))
        yield files.CONTEXTS, is_mix & (launches.context[correlation.launch] < 0) & unwritten
        has_no_group = np.maximum(launches.collective_op, launches.collective_task)[correlation.launch] < 0
        ungrouped = correlation.in_collective & has_no_group & bool(correlation.setup.level)
        yield files.COLLECTIVE_OPS, ungrouped & is_after_stream(files.COLLECTIVE_OPS)

    def _is_launch_complete(self) -> Mask:
        """Return for each task whether its launch has been read or can no longer arrive. Otherwise mark the API stream
        as awaited.
        """
        correlation, watermarks, tasks = self._correlation, self._watermarks, self._correlation.tasks
        ready = correlation.launched.copy()
        rows = np.flatnonzero(~ready)
        is_complete = watermarks.is_complete_until(tasks.time[rows], files.API)
        if tasks.static[0]:
            # Graph tasks have the time of their capture, so stream watermarks do not apply to them.
            ops, op = self._records.graph_ops, correlation.graph_op[rows]
            has_graph_op = take_or_default((ops.claimed == 0) & (ops.task_type != COMMUNICATION), op) == 1
            needs_no_op = ~correlation.is_kernel[rows] | watermarks.is_idle(files.GRAPH_TASKS, *GRAPH_OPS)
            has_no_records = needs_no_op & watermarks.is_idle(*GRAPH_COLLECTIVES)
            is_complete &= has_graph_op & watermarks.is_drained(*GRAPH_COLLECTIVES, *GRAPH_OPS) | has_no_records
        else:
            # Launches can nest, so a later launch is sufficient evidence only for tasks that are not kernels or steps.
            has_later_launch = _get_last_times([self._records.launches], tasks.thread[rows], 0) > tasks.time[rows]
            is_kernel_or_step = (
                correlation.has_trait(TaskTrait.KERNEL | TaskTrait.KERNEL_IN_LAUNCH) | correlation.in_step
            )
            is_complete |= has_later_launch & ~is_kernel_or_step[rows]
            if not is_complete.all():
                self.awaited.add(files.API)
        ready[rows] = is_complete
        return ready

    def _is_operator_complete(self) -> Mask:
        """Return for each task whether the node, tensor and context records that it needs have been read or cannot
        arrive.
        """
        correlation, records, launches = self._correlation, self._records, self._launches
        fused = correlation.has_trait(TaskTrait.FUSED)
        is_operator = correlation.launched & correlation.is_kernel & ~correlation.in_collective
        ready = np.ones(len(correlation.tasks), np.bool_)
        if correlation.setup.level:
            is_node_missing = (correlation.node < 0) | fused & is_operator
            is_required = (is_operator | correlation.in_collective) & is_node_missing
            ready &= self._is_stream_complete(files.NODES, [records.nodes], is_required)
        if correlation.setup.level or files.TENSORS in self._watermarks.read_status.unread_bytes:
            ended = take_or_default(launches.tensor_lists.ended, launches.tensor_list[correlation.launch]) == 1
            ready &= self._is_stream_complete(files.TENSORS, [records.pieces], is_operator & (fused | ~ended))
        node_type = take_or_default(records.nodes.task_type, correlation.node)
        may_be_mix = (node_type == MIX_AIC) | (node_type == MIX_AIV) | (not correlation.mix_is_typed)
        is_context_missing = is_operator & may_be_mix & (launches.context[correlation.launch] < 0)
        is_required = correlation.may_have_sub_tasks & (fused | is_context_missing)
        contexts = [records.contexts, records.step_contexts]
        return ready & self._is_stream_complete(files.CONTEXTS, contexts, is_required)

    def _is_collective_complete(self) -> Mask:
        """Return for each task whether its collective's tasks and descriptions have been read or cannot arrive. It is
        true outside collectives.
        """
        correlation, records, launches = self._correlation, self._records, self._launches
        is_required = correlation.in_collective
        if not is_required.any():
            return ~is_required
        # A collective ends with its last task, so all of its tasks must be known.
        is_recorded = launches.get_column("type", correlation.launch) != INFERRED
        ready = self._is_stream_complete(files.TASKS, [correlation.tasks], is_required & is_recorded)
        if records.reads_links:
            ready &= self._is_stream_complete(files.COLLECTIVE_TASKS, [records.link_tasks], is_required)
        is_required = is_required & (launches.collective_op[correlation.launch] < 0)
        ready &= self._is_stream_complete(files.COLLECTIVE_OPS, [records.collective_ops], is_required)
        is_required &= launches.collective_task[correlation.launch] < 0
        return ready & self._is_stream_complete(files.COLLECTIVE_TASKS, [records.collective_tasks], is_required)

    def _is_stream_complete(self, stream: str, tables: Sequence[HostRecordTable], is_required: Mask) -> Mask:
        """Return, for each task, whether `stream` is complete for its launch. It is true outside `is_required`."""
        is_complete = ~is_required
        if is_complete.all():
            return is_complete
        correlation, launches, required_rows = self._correlation, self._records.launches, np.flatnonzero(is_required)
        is_static = launches.static[correlation.launch[required_rows]]
        if stream == files.TASKS:
            is_static = correlation.tasks.static[required_rows]
        for static, indexes in group_rows(is_static):
            rows = required_rows[indexes]
            end = launches.end[correlation.launch[rows]]
            # Ordinary launches put their context ids in either stream.
            uses_both_streams = stream == files.CONTEXTS and not static
            names = (
                [to_unaging_stream(stream)] if static else [stream, to_unaging_stream(stream)][: 1 + uses_both_streams]
            )
            has_all_records = (
                _get_last_times(tables, correlation.tasks.thread[rows], None if uses_both_streams else static) > end
            )
            has_all_records |= (self._watermarks.is_timed_out if static else self._watermarks.is_complete_until)(
                end, *names
            )
            if not has_all_records.all():
                self.awaited.update(names)
            is_complete[rows] = has_all_records
        return is_complete


def _get_last_times(tables: Sequence[HostRecordTable], threads: Ints, static: int | None) -> Ints:
    """Return the time of the last record in `tables` for each of `threads`, or 0 if it has none."""
    latest_ticks: dict[int, int] = {}
    for table in tables:
        indexes = np.arange(len(table)) if static is None else np.flatnonzero(table.static == static)
        for thread, rows in group_rows(table.thread[indexes]):
            last_index: int = indexes.item(rows.item(-1))
            last_tick: int = table.time.item(last_index)
            latest_ticks[thread] = max(latest_ticks.get(thread, 0), last_tick)
    last = np.zeros(len(threads), np.int64)
    for thread, rows in group_rows(threads):
        last[rows] = latest_ticks.get(thread, 0)
    return last
