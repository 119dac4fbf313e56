"""Device-scheduled tasks, and the communication of fused operators (MC2).

A fused operator is a compute kernel with a concurrent AI CPU kernel, which enqueues copies and notifications on its
communicator's streams. The vendor defines its communication as the span of those tasks. The span is emitted once
`aicpu.data` has identified the tasks, or has timed out.
"""

import re
from typing import NamedTuple

import numpy as np

from proftail.common.arrays import count_leading_true, group_rows, take_or_default
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import ExecutionKind, Ints, Mask
from proftail.parsers.columnar.interval_index import KeyTimeIndex
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof import files, layouts
from proftail.parsers.msprof.chips.base import Chip, TaskCategory, make_task_key
from proftail.parsers.msprof.device.executions import JoinedRows, TaskExecutions
from proftail.parsers.msprof.framing import MAX_TICK, Records, select_records
from proftail.parsers.msprof.host.op_registry import DescriptionKind, DescriptionTable
from proftail.parsers.msprof.host.records import HostRecords
from proftail.parsers.msprof.host.task_metadata import ON_AI_CPU, ROW
from proftail.parsers.msprof.run_context import RunContext
from proftail.parsers.state import Stateful

AI_CPU_STREAM = "aicpu"
MAX_MARKS = 131_072
_MARK_TYPE, _FIRST, _LAST = 12, 0, 1


class _Markers(ColumnTable):
    stream = IntColumn()  # The stream of the kernel that wrote the marker.
    tick = IntColumn()
    key = IntColumn()
    is_last = IntColumn()


class CommunicationBounds(NamedTuple):
    """The communication bounds of each kernel. Without markers, they are the kernel's own start and end."""

    start: Ints
    end: Ints
    has_last: Mask  # No further mark will come.
    is_task_pending: Mask  # A marked task has not ended yet.


class MainTaskMarkers(Stateful):
    """The first and last main-stream task of each fused operator, from `aicpu.data`. They may outlast its kernel."""

    SAVED = ("marks", "last_tick")

    def __init__(self, chip: Chip) -> None:
        self.marks = _Markers()
        self.last_tick = 0
        self._chip = chip

    def add_records(self, records: Records, expanded: bool) -> None:
        """Buffer the first and last task markers in `records`, and update `last_tick`. `expanded` selects the id
        encoding.
        """
        tick, chip = records["tick"], self._chip
        has_timestamp = (records["magic"] == layouts.HOST_MAGIC) & (tick > 0) & (tick < MAX_TICK)
        if has_timestamp.any():
            self.last_tick = int(tick[has_timestamp][-1])
        is_mark = (records["type"] == _MARK_TYPE) & np.isin(records["place"], (_FIRST, _LAST))
        marks = select_records(records, has_timestamp & is_mark)
        writer = chip.decode_ai_cpu_ids(marks.view(layouts.AI_CPU_WRITER.dtype), expanded)
        self.marks += _Markers.from_columns(
            len(marks),
            stream=chip.get_stream_id(make_task_key(writer)),
            tick=marks["tick"],
            key=make_task_key(chip.decode_ai_cpu_ids(marks, expanded)),
            is_last=marks["place"] == _LAST,
        )

    def get_bounds(self, kernels: JoinedRows, tasks: TaskExecutions) -> CommunicationBounds:
        """Return the bounds of each of `kernels`, from the `tasks` that its markers refer to."""
        marks = self.marks
        kernel = KeyTimeIndex(kernels.stream, kernels.start).find_latest(marks.stream, marks.tick)
        within = marks.tick <= take_or_default(kernels.end, kernel, -1)
        marks, kernel = marks[within], kernel[within]
        # Ids wrap around, so use the first task with the id that ends after the kernel's start.
        task = KeyTimeIndex(tasks.key, -tasks.end).find_latest(marks.key, -kernels.start[kernel])
        is_first, is_last = marks.is_last == 0, marks.is_last == 1
        bounds = CommunicationBounds(kernels.start.copy(), kernels.end.copy(), *np.zeros((2, len(kernels)), np.bool_))
        has_task = task >= 0
        bounds.start[kernel[has_task & is_first]] = tasks.start[task[has_task & is_first]]
        bounds.end[kernel[has_task & is_last]] = tasks.end[task[has_task & is_last]]
        bounds.has_last[kernel[is_last]] = bounds.is_task_pending[kernel[~has_task]] = True
        return bounds._replace(end=np.maximum(bounds.start, bounds.end))

    def drop_expired(self, before_tick: int) -> None:
        self.marks = self.marks[self.marks.tick >= before_tick][-2 * MAX_MARKS :]


COMMUNICATOR_STREAMS = (files.COMMUNICATORS, files.to_unaging_stream(files.COMMUNICATORS))
_FUSED_KERNEL = re.compile("Mc2AicpuKernel$|^RunAicpuKfcSrv", re.IGNORECASE)
_MAX_TASKS = 1 << 18  # Above half of this, operators stop waiting for their markers.
_DISORDER_SECONDS = 0.01  # The maximum reordering between the records of several AI CPUs.
_MARKER_TIMEOUT_SECONDS = 60


class FusedCommunicationTracker(Stateful):
    """Derives the communication spans of fused operators on one device."""

    SAVED = ("tasks", "kernels", "main_tasks", "group_counts")

    def __init__(self, device: int, chip: Chip, context: RunContext, host: HostRecords) -> None:
        self.tasks = TaskExecutions()  # Tasks that may belong to a running operator.
        self.kernels = JoinedRows()  # Kernels whose communication span is not known yet.
        self.main_tasks = MainTaskMarkers(chip)
        self.group_counts: dict[int, int] = {}  # The number of emitted communications, by group.
        self.stream = f"device_{device}/{AI_CPU_STREAM}"
        self._device, self._chip, self._context, self._host = device, chip, context, host

    @property
    def has_unread_markers(self) -> bool:
        """Whether unread bytes may contain the markers that the buffered kernels need."""
        is_lagging = self.main_tasks.last_tick <= self.kernels.end.max(initial=-1)
        return bool(is_lagging) and not self._context.watermarks.is_drained(self.stream)

    def is_device_scheduled(self, keys: Ints) -> Mask:
        return np.isin(self._chip.get_stream_id(keys), [*self._host.scheduled_streams])

    def is_group_missing(self, role: Ints, op: Ints, stream: Ints) -> Mask:
        """Return which tasks are fused communication kernels whose stream has no known group."""
        is_missing = self._is_fused(role, op)
        if is_missing.any():
            is_missing[is_missing] = self._get_groups(stream[is_missing]) == 0
        return is_missing

    def build_collectives(
        self, rows: JoinedRows, now: int, mhz: float, is_final: bool, output: ParserOutput
    ) -> JoinedRows:
        """Return a collective for each finalized AI CPU kernel of a fused operator. `now` is the last tick of
        `rows`.
        """
        self.kernels += rows[np.flatnonzero(self._is_fused(rows.role, rows.op))]
        if not len(self.kernels) or not len(fused := self._pop_finalized(now, mhz * 1e6, is_final)):
            return JoinedRows()
        group = self._get_groups(fused.stream)
        for group_id, indexes in group_rows(group):
            group_streams = [
                stream for stream, stream_group in self._host.scheduled_streams.items() if stream_group == group_id
            ]
            tasks = self.tasks[np.isin(self._chip.get_stream_id(self.tasks.key), group_streams)]
            fused.start[indexes], fused.end[indexes] = self._compute_spans(
                fused.start[indexes], fused.end[indexes], tasks
            )
            first_number = self.group_counts.get(group_id, 0)
            fused.number[indexes], self.group_counts[group_id] = (
                first_number + np.arange(len(indexes)),
                first_number + len(indexes),
            )
        kernels = self._context.descriptions.table[fused.op]
        descriptions = DescriptionTable.from_columns(
            len(fused), form=DescriptionKind.COLLECTIVE, name=kernels.name, op_type=kernels.op_type, group=group
        )
        fused.op[:], fused.replay[:] = self._context.descriptions.intern_descriptions(descriptions, output), 1
        fused.operands[:] = fused.blocks[:] = fused.sizes[:] = 0
        return fused

    def drop_expired(self, before_tick: int) -> None:
        self.tasks = self.tasks[self.tasks.end >= before_tick][-_MAX_TASKS:]
        self.main_tasks.drop_expired(before_tick)

    def _pop_finalized(self, now: int, hertz: float, is_final: bool) -> JoinedRows:
        """Remove and return the kernels that need no more data, with the bounds from their markers."""
        kernels, watermarks, main = self.kernels, self._context.watermarks, self.main_tasks
        bounds = main.get_bounds(kernels, self.tasks)
        is_passed = kernels.end < main.last_tick - _DISORDER_SECONDS * hertz
        is_overdue = is_final | (kernels.end < now - _MARKER_TIMEOUT_SECONDS * hertz)
        is_overdue |= len(self.tasks) > _MAX_TASKS // 2
        is_timed_out = watermarks.is_idle(self.stream) | is_overdue & watermarks.is_drained(self.stream)
        has_marks = bounds.has_last | is_passed | is_timed_out
        count = count_leading_true(has_marks & (~bounds.is_task_pending | is_overdue))
        finalized, self.kernels = kernels[np.arange(count)], kernels[count:]
        finalized.start[:], finalized.end[:] = bounds.start[:count], bounds.end[:count]
        return finalized

    def _is_fused(self, role: Ints, op: Ints) -> Mask:
        """Return which tasks are the AI CPU communication kernels of fused operators, from their `role` flags and `op`
        ids.
        """
        fused: Mask = role & (ON_AI_CPU | ROW) == ON_AI_CPU | ROW
        if fused.any():
            numbers, indexes = self._context.descriptions.factorize_ids(op[fused])
            ops = (self._context.descriptions.get_description(number).op for number in numbers)
            is_fused_op = [op.kind != ExecutionKind.KERNEL and bool(_FUSED_KERNEL.search(op.name)) for op in ops]
            fused[fused] = np.array(is_fused_op)[indexes]
        return fused

    def _get_groups(self, stream: Ints) -> Ints:
        """Return the communicator of each `stream`. In a graph, a kernel's stream is an alias of the captured
        stream.
        """
        distinct, indexes = np.unique(stream, return_inverse=True)
        host = self._host
        origins = (host.graph_origins.get(self._device << 16 | s, s) for s in distinct.tolist())
        return np.array([host.communicators.get(s, 0) for s in origins], np.int64)[indexes]

    def _compute_spans(self, start: Ints, end: Ints, tasks: TaskExecutions) -> tuple[Ints, Ints]:
        """Return the span of the main-stream `tasks` that end within each kernel, or else the kernel's own span."""
        order = np.argsort(end, kind="stable")
        owner = np.append(order, -1)[np.searchsorted(end[order], tasks.end)]
        within = tasks.end >= take_or_default(start, owner, MAX_TICK)
        tasks, owner = tasks[within], owner[within]
        stream, main = self._chip.get_stream_id(tasks.key), np.full(len(start), -1)
        is_main_task = tasks.category == TaskCategory.LEADS_COMMUNICATION
        main[owner[is_main_task]] = stream[is_main_task]
        is_included = (main[owner] < 0) | (main[owner] == stream)
        first, last = np.full(len(start), MAX_TICK), np.zeros(len(start), np.int64)
        np.minimum.at(first, owner[is_included], tasks.start[is_included])
        np.maximum.at(last, owner[is_included], tasks.end[is_included])
        return np.where(last, np.maximum(first, start), start), np.where(last, last, end)
