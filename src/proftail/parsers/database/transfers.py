"""Reads the link transfers of a database's collectives."""

import numpy as np

from proftail.common.arrays import take_or_default
from proftail.parsers import transfers
from proftail.parsers.batch import END_OF_TIME
from proftail.parsers.database.tables import ReadOnlyDatabase
from proftail.parsers.transfers import MAX_LINK_TASKS, LinkTasks, Transfers

_TASK_INFO = "COMMUNICATION_TASK_INFO"
_LINK_COLUMNS = {
    "plane": "planeId",
    "local_index": "srcRank",
    "remote_index": "dstRank",
    "size_bytes": "size",
    "link_type": "linkType",
}
_REQUIRED_COLUMNS = {
    _TASK_INFO: (*_LINK_COLUMNS.values(), "globalTaskId", "opId", "taskType", "transportType", "rdmaType"),
    "COMMUNICATION_OP": ("opId", "opName", "endNs"),
    "TASK": ("globalTaskId", "startNs", "endNs"),
}


def read_transfers(tables: ReadOnlyDatabase) -> Transfers | None:
    """Return all transfers, with the collective's row id as `row`, or None if the tasks exceed `MAX_LINK_TASKS`."""
    if not all(tables.has_table(table, column) for table, names in _REQUIRED_COLUMNS.items() for column in names):
        return Transfers()
    if tables.fetch_rows(f"SELECT 1 FROM {_TASK_INFO} LIMIT 1 OFFSET {MAX_LINK_TASKS}"):
        return None
    limit = f"LIMIT {MAX_LINK_TASKS + 1}"
    copy_names = f"(SELECT id FROM STRING_IDS WHERE value IN {transfers.COPY_TASK_NAMES})"
    expressions = {name: f"c.{column}" for name, column in _LINK_COLUMNS.items()} | {
        "row": "o.rowid",
        "is_copy": f"c.transportType = {transfers.SDMA_TRANSPORT} AND c.taskType IN {copy_names}",
        "is_payload": f"c.rdmaType = {transfers.RDMA_PAYLOAD}",
    }
    keys, op_names, op_ends_ns, *columns = tables.fetch_integers(
        ("c.globalTaskId", "o.opName", "o.endNs", *expressions.values()),
        f"{_TASK_INFO} c JOIN COMMUNICATION_OP o ON o.opId = c.opId {limit}",
    )
    task_keys, start_ns, end_ns = tables.fetch_integers(
        _REQUIRED_COLUMNS["TASK"], f"TASK WHERE globalTaskId IN (SELECT globalTaskId FROM {_TASK_INFO}) {limit}"
    )
    if max(len(keys), len(task_keys)) > MAX_LINK_TASKS:
        return None
    # All replays of a graph's task have one id. A task that starts after its collective's end is still part of it.
    indexes = transfers.find_collectives(keys, op_ends_ns, task_keys, start_ns)
    last_indexes = transfers.find_collectives(keys, END_OF_TIME - op_ends_ns, task_keys, np.zeros_like(task_keys))
    indexes = np.where(indexes >= 0, indexes, last_indexes)
    has_collective = indexes >= 0
    tasks = LinkTasks.from_columns(len(keys), **dict(zip(expressions, columns, strict=True)))[indexes[has_collective]]
    tasks.start[:], tasks.end[:] = start_ns[has_collective], end_ns[has_collective]
    rowids, first, tasks.row[:] = np.unique(tasks.row, return_index=True, return_inverse=True)
    name_ids = take_or_default(op_names, indexes[has_collective][first])
    names = tables.fetch_strings(name_ids)
    result = transfers.extract_transfers(tasks, transfers.mark_point_to_point([names[i] for i in name_ids.tolist()]))
    result.row[:] = rowids[result.row]
    return result
