"""Array functions and task expansion shared by the host and device encoders."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from proftail.parsers.msprof.layouts import RecordLayout
from proftail.simulator.collectives import StreamRole
from proftail.simulator.model import (
    COLLECTIVE_STREAM,
    DEVICE_STREAM,
    GRAPH_COUNT,
    TICK_NS,
    Executions,
    compute_task_ids,
)
from proftail.simulator.op_catalog import OpTable
from proftail.simulator.ops import SimulatedOpKind, get_op_indexes

Records = NDArray[np.void]


def build_records(layout: RecordLayout, size: int | tuple[int, ...], /, **fields: Any) -> Records:
    """Return `size` records of `layout` with its magic and `fields` set. All other bytes are zero."""
    records = np.zeros(size, layout.dtype)
    if layout.magic is not None:
        records["magic"] = layout.magic
    for name, value in fields.items():
        records[name] = value
    return records


def take_records(records: Records, indexes: NDArray[Any]) -> Records:
    """Return `records[indexes]`, copied bytewise: NumPy would leave the padding between fields uninitialized."""
    selected: Records = records.view(f"V{records.itemsize}").take(indexes).view(records.dtype)
    return selected


def repeat_indexes(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each index repeated `counts[index]` times, and each repetition's number from 0."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]


class StreamTasks(NamedTuple):
    """Executions as the tasks on their streams: each collective is replaced by its parts."""

    rows: Executions
    owner: NDArray[np.int64]  # The index of each task's execution.
    submit_ticks: NDArray[np.int64]  # Host ticks after that execution's launch.
    ids: NDArray[np.int64]
    wraps: NDArray[np.int64]

    @property
    def after_flip(self) -> NDArray[np.bool_]:
        """Whether each task is the first after its stream's task id wrapped around."""
        flips: NDArray[np.bool_] = (self.ids == 1) & (self.wraps > 0)
        flips &= self.rows["stream"] != DEVICE_STREAM
        return flips


class TaskExpander:
    """Expands collectives into the tasks that they run on streams."""

    def __init__(self, catalog: OpTable) -> None:
        self._kind = catalog.kind
        self._per_step = len(catalog.parts)
        table = []
        for parent_op in range(len(catalog.ops)):
            tasks = catalog.get_tasks(parent_op)
            stream_roles = [part.stream_role for _, part in tasks]
            for n, (op, part) in enumerate(tasks):
                index_and_count = stream_roles[:n].count(part.stream_role), stream_roles.count(part.stream_role)
                table.append(
                    (parent_op, op, part.stream_role, *index_and_count, part.submit_ticks, *part.start, *part.end)
                )
        columns = np.array(table).T
        parent_ops, self._op, *self._parts = columns[:6].astype(np.int64)
        self._edges = {"start": columns[6:8], "end": columns[8:]}
        self._part_counts = np.bincount(parent_ops)
        self._first_part = self._part_counts.cumsum() - self._part_counts

    def expand_tasks(self, executions: Executions) -> StreamTasks:
        """Return the tasks of `executions`, with their task ids."""
        owner, part = repeat_indexes(self._part_counts[get_op_indexes(executions)])
        rows = executions.take(owner)
        part += self._first_part[get_op_indexes(rows)]
        part_rows = np.flatnonzero(self._op[part] != rows["op"])
        rows[part_rows] = self._build_part_rows(rows[part_rows], part[part_rows])
        return StreamTasks(rows, owner, self._parts[3][part], *compute_task_ids(rows["number"]))

    def get_exported_tasks(self, executions: Executions) -> Executions:
        """Return the kernels, collectives and collectives' own kernels, in the order of the vendor's rows."""
        kind = self._kind[get_op_indexes(executions)]
        rows = executions[(kind == SimulatedOpKind.KERNEL) | (kind == SimulatedOpKind.COLLECTIVE)]
        tasks = self.expand_tasks(rows)
        is_part = self._kind[get_op_indexes(tasks.rows)] == SimulatedOpKind.COLLECTIVE_PART
        later = tasks.rows["start"][is_part] > rows["start"][tasks.owner[is_part]]
        return np.insert(rows, tasks.owner[is_part] + later, tasks.rows[is_part])

    def _build_part_rows(self, collectives: Executions, part: NDArray[np.int64]) -> Executions:
        """Return the rows of the parts `part` of `collectives`, with their times, streams and task numbers."""
        rows = collectives.copy()
        rows["op"] = self._op[part]
        ticks = (collectives["end"] - collectives["start"]) // TICK_NS
        for edge, (share, nanoseconds) in self._edges.items():
            offset = (ticks * share[part]).astype(np.int64) * TICK_NS
            rows[edge] = collectives["start"] + offset + nanoseconds[part].astype(np.int64)
        stream_role, position, part_count = (column[part] for column in self._parts[:3])
        on_communicator, in_graph = stream_role == StreamRole.COMMUNICATOR, collectives["in_graph"]
        call = np.where(on_communicator & in_graph, collectives["call"] % self._per_step, collectives["call"])
        rows["number"] = position + np.where(stream_role, call * part_count, collectives["number"])
        kernels_stream = np.where(in_graph, collectives["stream"] + 3 * GRAPH_COUNT, COLLECTIVE_STREAM)
        rows["stream"] = np.select([on_communicator, stream_role > 0], [kernels_stream, DEVICE_STREAM], rows["stream"])
        return rows
