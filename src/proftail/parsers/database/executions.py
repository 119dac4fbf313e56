"""Reads ranges of a database's kernels, collectives and host calls."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from proftail.common.arrays import group_rows
from proftail.parsers.batch import UNKNOWN, Batch, ExecutionKind, Ints, Mask, Op
from proftail.parsers.columnar.hashing import hash_rows
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.database.contents import (
    COLLECTIVE_TABLE,
    COMPUTE_TABLE,
    HOST_CALL_TABLE,
    NO_ID,
    SCHEDULE_TABLE,
    DatabaseIndex,
)
from proftail.parsers.database.tables import ReadOnlyDatabase, format_sql_list
from proftail.parsers.exports import columns
from proftail.parsers.exports.counters import Quotients
from proftail.parsers.exports.operands import parse_operands, summarize_operands
from proftail.parsers.exports.rows import build_collective_op, build_op, parse_collective_id
from proftail.parsers.exports.table import MAX_DURATION_US, MAX_START_NS
from proftail.parsers.host_calls import API_LEVEL_NAMES, ApiKey, CallIntervals, HostCalls
from proftail.parsers.msprof.enums import get_implied_task_type
from proftail.parsers.msprof.framework import compute_group_key
from proftail.parsers.tensors import NOT_AVAILABLE, OPERAND_COLUMNS, get_element_bits

_NODE_LEVEL = 10000
_KERNEL, _SCHEDULE_TASK, _COLLECTIVE, _UNDESCRIBED_TASK = range(4)
_TENSOR_COLUMNS = [f"{side}{part}" for side in ("input", "output") for part in ("Shapes", "DataTypes", "Formats")]


class _ExecutionColumns(ColumnTable):
    start_ns = IntColumn()
    end_ns = IntColumn()
    device = IntColumn()
    launch_ns = IntColumn()
    stream = IntColumn()
    task = IntColumn()
    model = IntColumn()
    context = IntColumn()
    blocks = IntColumn()
    mix_blocks = IntColumn()
    payload = IntColumn()
    form = IntColumn()
    # The remaining columns are ids in `STRING_IDS`.
    names = IntColumn(4)  # Name, op type, task type and the runtime's task type.
    state = IntColumn()
    hf32 = IntColumn()
    group = IntColumn()
    tensors = IntColumn(len(_TENSOR_COLUMNS))


class DatabaseExecutions:
    """The executions in one slice of a `DatabaseIndex`. The database is read only by the constructor."""

    def __init__(self, tables: ReadOnlyDatabase, contents: DatabaseIndex, selection: slice) -> None:
        self._contents = contents
        self._rowid = rowid = contents.rowid[selection]
        kernels, collectives = np.sort(rowid[rowid >= 0]), np.sort(~rowid[rowid < 0])
        rows = _read_kernels(tables, kernels) + _read_collectives(tables, contents, collectives)
        by_rowid = np.lexsort((np.where(rowid < 0, ~rowid, rowid), rowid < 0))
        self.rows = rows = rows[np.argsort(by_rowid)]
        self.duration_ns = rows.end_ns - rows.start_ns
        self.counters = contents.counters.read_values(tables, contents.counter_rowids[selection])
        self._texts = tables.fetch_strings(np.vstack([rows.names, rows.state, rows.hf32, rows.group, rows.tensors]))
        described, self._op = _find_distinct(np.vstack([rows.form, rows.names]))
        self._ops = [_build_op(form, *map(self._texts.__getitem__, ids)) for form, *ids in described]
        self._collective_ids = self._build_collective_ids() if len(collectives) else None
        tensors, index = _find_distinct(rows.tensors)
        cells = [tuple(map(self._texts.__getitem__, ids)) for ids in tensors]
        summary = summarize_operands(cells)
        self._tensors = dict(zip(summary[:, 0].view(np.uint64).tolist(), cells, strict=True))
        self._summary = summary[index]

    @property
    def is_valid(self) -> Mask:
        """A mask of the rows whose start, end and device are in range."""
        rows = self.rows
        has_start = (rows.start_ns > 0) & (rows.start_ns < MAX_START_NS)
        has_end = (rows.end_ns >= rows.start_ns) & (self.duration_ns <= MAX_DURATION_US * 1000)
        return has_start & has_end & (rows.device >= 0) & (rows.device < 2**20)

    @property
    def missing_info_count(self) -> int:
        """The number of kernel tasks that have no row of task info, and are therefore unattributed."""
        return int(np.count_nonzero(self.rows.form == _UNDESCRIBED_TASK))

    def build_batch(self, device: int, selection: Ints, counters: Quotients, horizon_ns: int) -> Batch:
        """Return the executions at the indexes `selection` as a batch of `device`. Its text cells are formatted on
        demand.
        """
        rows, (keys, bytes_in, bytes_out) = self.rows[selection], self._summary[selection].T
        is_launched, transfers = rows.launch_ns > 0, self._contents.transfers
        batch = Batch(
            device=self._contents.get_device(device),
            ops=self._ops,
            op=self._op[selection],
            start_ns=rows.start_ns,
            duration_ns=self.duration_ns[selection],
            blocks=np.maximum(rows.blocks, 0),
            operands_key=keys.astype(np.uint64),
            bytes_in=bytes_in + np.maximum(rows.payload, 0),
            bytes_out=bytes_out,
            operands=lambda key: parse_operands(self._tensors[key]) if key else (),
            cells=dict,
            horizon_ns=horizon_ns,
            counters=counters or None,
            stream=rows.stream,
            task_id=rows.task,
            launch_ns=np.where(is_launched, rows.launch_ns, UNKNOWN),
            step=self._contents.find_steps(np.where(is_launched, rows.launch_ns, rows.start_ns)),
            clock_anchor_ns=self._contents.session_start_ns,
            collective_ids=None if self._collective_ids is None else self._collective_ids[selection],
            transfers=transfers.select_collectives(~self._rowid[selection]) if transfers else None,
        )
        return replace(batch, cells=partial(self._format_cells, batch, selection))

    def _build_collective_ids(self) -> Ints:
        """Return a (group key, sequence, replay) row for each execution, with zeros for those that are not
        collectives.
        """
        collective_ids = np.zeros((len(self.rows), 3), np.int64)
        indexes = np.flatnonzero(self.rows.form == _COLLECTIVE)
        collective_ids[indexes] = [parse_collective_id(self._texts[name]) for name in self.rows.names[0, indexes]]
        indexes = indexes[collective_ids[indexes, 0] != 0]
        for string_id, group_indexes in group_rows(self.rows.group[indexes]):
            if group_name := self._texts[string_id]:
                collective_ids[indexes[group_indexes], 0] = compute_group_key(group_name)
        return collective_ids

    def _format_cells(self, batch: Batch, selection: Ints) -> dict[str, Sequence[str]]:
        """Return the cells of the executions at `selection` by column name, formatted as in the vendor's export."""
        rows, cells = self.rows[selection], columns.format_batch_cells(batch)
        numbers = {
            "Model ID": rows.model,
            columns.TASK: rows.task,
            columns.BLOCKS: batch.blocks,
            columns.MIX_BLOCKS: rows.mix_blocks,
            "Context ID": np.where(rows.context == NO_ID, -1, rows.context),
            columns.STEP: batch.step,
        }
        for name, values in numbers.items():
            cells[name] = [str(value) if value >= 0 else NOT_AVAILABLE for value in values.tolist()]
        texts = {columns.NAME: rows.names[0], "OP State": rows.state, "HF32 Eligible": rows.hf32}
        for name, ids in (*texts.items(), *zip(OPERAND_COLUMNS, rows.tensors, strict=True)):
            cells[name] = [self._texts[number] or NOT_AVAILABLE for number in ids.tolist()]
        for name in columns.FORMATS:
            cells[name] = columns.strip_format_prefixes(cells[name])
        # At profiler level 0 the task type is inferred, so the cell stays absent as in the vendor's export.
        types = zip(cells[columns.TASK_TYPE], rows.names[2].tolist(), rows.form.tolist(), strict=True)
        cells[columns.TASK_TYPE] = [
            cell if self._texts[number] or form == _COLLECTIVE else NOT_AVAILABLE for cell, number, form in types
        ]
        for name, counter_values in self.counters.items():
            form = "{:.0f}" if name.endswith("cycles") else "{:.3f}"
            cells[name] = [form.format(v) if v == v else NOT_AVAILABLE for v in counter_values[selection].tolist()]
        return cells


def _build_op(row_kind: int, name: str, op_type: str, task_type: str, runtime_type: str) -> Op:
    """Return the `Op` of a row. A task without an op is unattributed, and a collective's task is a
    `COLLECTIVE_PART`.
    """
    if row_kind == _COLLECTIVE:
        return build_collective_op(name, op_type)
    op = build_op(name, op_type, task_type or get_implied_task_type(runtime_type))
    if op is None:
        return Op(ExecutionKind.UNATTRIBUTED, "")
    is_part = (
        row_kind == _SCHEDULE_TASK or op.kind is ExecutionKind.COLLECTIVE
    )  # The collective itself has a separate row.
    return op._replace(kind=ExecutionKind.COLLECTIVE_PART) if is_part else op


def _find_distinct(rows: Ints) -> tuple[list[list[int]], Ints]:
    """Return the distinct columns of `rows`, and the index of each original column among them."""
    _, first, index = np.unique(hash_rows(*rows), return_index=True, return_inverse=True)
    return rows[:, first].T.tolist(), index


def _select_rows(
    tables: ReadOnlyDatabase, source: str, rowid: Ints, **selected_columns: str | list[str]
) -> _ExecutionColumns:
    """Select `selected_columns` from the table aliased `t`, ordered by row id. All other columns are -1."""
    expressions = ["NULL"] * _ExecutionColumns.WIDTH
    for name, expression in selected_columns.items():
        expressions[_ExecutionColumns.COLUMN_INDEXES[name]] = expression  # type: ignore[index,assignment]
    selection = f"{source} WHERE t.rowid IN {format_sql_list(rowid)} GROUP BY t.rowid ORDER BY t.rowid"
    return _ExecutionColumns(np.ascontiguousarray(tables.fetch_integers(expressions, selection)))


def _build_launch_query(tables: ReadOnlyDatabase, condition: str = "1") -> str:
    """Return an SQL expression for the end time of the host call that launched row `t`."""
    query = f"(SELECT a.endNs FROM {HOST_CALL_TABLE} a WHERE a.connectionId = t.connectionId AND {condition})"
    return query if tables.has_table(HOST_CALL_TABLE) else "NULL"


def _read_kernels(tables: ReadOnlyDatabase, rowid: Ints) -> _ExecutionColumns:
    """Return the `TASK` rows with the ids `rowid`, joined with their compute or schedule details and launch times."""
    if not len(rowid):
        return _ExecutionColumns()
    row_kinds = {COMPUTE_TABLE: _KERNEL, SCHEDULE_TABLE: _SCHEDULE_TASK}
    joined = [table for table in row_kinds if tables.has_table(table)]
    kind_cases = "".join(f"CASE WHEN {table}.globalTaskId NOTNULL THEN {row_kinds[table]} END, " for table in joined)

    def coalesce_columns(*names: str) -> str:
        """Return an SQL expression for the first non-null value among the columns `names` that exist."""
        existing = [f"{table}.{name}" for table in joined for name in names if tables.has_table(table, name)]
        return f"coalesce({', '.join(existing)}, NULL)" if existing else "NULL"

    return _select_rows(
        tables,
        " ".join(["TASK t", *(f"LEFT JOIN {j} ON {j}.globalTaskId = t.globalTaskId" for j in joined)]),
        rowid,
        start_ns="t.startNs",
        end_ns="t.endNs",
        device="t.deviceId",
        # The launch time of a graph node refers to the graph's capture, not to a replay.
        launch_ns=_build_launch_query(tables, f"(t.modelId IN (-1, {NO_ID}) OR a.type != {_NODE_LEVEL})"),
        stream="t.streamId",
        task="t.taskId",
        model="t.modelId",
        context="t.contextId",
        blocks=coalesce_columns("blockNum", "blockDim"),
        mix_blocks=coalesce_columns("mixBlockNum", "mixBlockDim"),
        form=f"coalesce({kind_cases}{_UNDESCRIBED_TASK}, NULL)",
        names=[*map(coalesce_columns, ("name", "opType", "taskType")), "t.taskType"],
        state=coalesce_columns("opState"),
        hf32=coalesce_columns("hf32Eligible"),
        tensors=[*map(coalesce_columns, _TENSOR_COLUMNS)],
    )


def _read_collectives(tables: ReadOnlyDatabase, contents: DatabaseIndex, rowid: Ints) -> _ExecutionColumns:
    """Return the collectives with the ids `rowid`, with their payload in bytes and their devices."""
    if not len(rowid):
        return _ExecutionColumns()
    types = "ENUM_HCCL_DATA_TYPE"
    sizes = tables.fetch_rows(f"SELECT id, name FROM {types} LIMIT 256") if tables.has_table(types) else []
    bits = " ".join(f"WHEN {n} THEN {get_element_bits(str(t))}" for n, t in sizes if isinstance(n, int))
    has_size = bits and tables.has_table(COLLECTIVE_TABLE, "count")
    has_device = tables.has_table(COLLECTIVE_TABLE, "deviceId")
    rows = _select_rows(
        tables,
        f"{COLLECTIVE_TABLE} t",
        rowid,
        start_ns="t.startNs",
        end_ns="t.endNs",
        device="t.deviceId" if has_device else "t.connectionId",
        launch_ns=_build_launch_query(tables),
        payload=f"(t.count < 1e13) * t.count * CASE t.dataType {bits} END / 8" if has_size else "0",
        form=str(_COLLECTIVE),
        names=["t.opName", "t.opType" if tables.has_table(COLLECTIVE_TABLE, "opType") else "-1", "-1", "-1"],
        group="t.groupName" if tables.has_table(COLLECTIVE_TABLE, "groupName") else "-1",
    )
    if not has_device:
        devices = contents.collective_devices
        rows.device[:] = [devices.get(c, devices.get(UNKNOWN, -1)) for c in rows.device.tolist()]
    return rows


_CALL_COLUMNS = ("startNs", "endNs", "type", "name", "globalTid & 0xFFFFFFFF")


def read_host_calls(tables: ReadOnlyDatabase, after_row: int, limit: int) -> tuple[HostCalls, int]:
    """Return the host calls in the `limit` rows after `after_row`, and the last row id that was read."""
    source = f"{HOST_CALL_TABLE} WHERE rowid > {after_row} ORDER BY rowid LIMIT {limit}"
    rows = tables.fetch_integers(("rowid", *_CALL_COLUMNS), source)
    last = int(rows[0].max(initial=after_row))
    is_call = (rows[1] > 0) & (rows[2] >= rows[1]) & np.isin(rows[3], list(API_LEVEL_NAMES))
    _, start, end, level, name, thread = rows[:, is_call]
    _, first, api = np.unique(hash_rows(level, name), return_index=True, return_inverse=True)
    texts = tables.fetch_strings(name[first])
    apis = [(API_LEVEL_NAMES[n], texts[t]) for n, t in zip(level[first], name[first], strict=True)]
    nanoseconds = np.zeros(len(apis), np.int64)
    np.add.at(nanoseconds, api, end - start)
    sums: dict[ApiKey, tuple[int, int]] = {}
    for key, calls, time in zip(apis, np.bincount(api).tolist(), nanoseconds.tolist(), strict=True):
        before = sums.get(key, (0, 0))
        sums[key] = before[0] + calls, before[1] + time
    return HostCalls(sums, lambda: CallIntervals(apis, api, thread, start, end)), last
