"""Derives link transfers from the tasks of collectives, by the rules of the vendor's communication matrix."""

import re
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from proftail.common.arrays import Ints, Mask, mark_run_ends, take_or_default
from proftail.parsers.columnar.interval_index import KeyTimeIndex
from proftail.parsers.columnar.table import ColumnTable, IntColumn

MAX_LINK_TASKS = 2_000_000  # In one database, or waiting for a join in a raw capture.
LINK_TASK_LIMIT = "link_task_limit"  # The reason of the diagnostic.
COPY_TASK_NAMES = ("Memcpy", "Reduce_Inline")
SDMA_TRANSPORT, RDMA_PAYLOAD = 0, 1  # The vendor's transport type and RDMA type.
_MAX_MEMBER_INDEX = 2**20 - 1
_MAX_TASK_BYTES = 2**40
_POINT_TO_POINT = re.compile("send|receive", re.IGNORECASE)
# The number of tasks after an RDMA payload that complete its transfer.
_POINT_TO_POINT_NOTIFY_COUNT, _COLLECTIVE_NOTIFY_COUNT = 2, 4


class Transport(IntEnum):
    LOCAL = 0
    HCCS = 1
    PCIE = 2
    RDMA = 3
    SIO = 4
    UNKNOWN = 5


# By the link type of a copy task. Type 5 is HCCS through a switch, and the last entry stands for all others.
_COPY_TRANSPORTS = np.array(
    [Transport[name] for name in ("LOCAL", "HCCS", "PCIE", "UNKNOWN", "SIO", "HCCS", "UNKNOWN")]
)


class LinkTasks(ColumnTable):
    """Executions of the tasks of collectives. The link columns have the vendor's values."""

    row = IntColumn()  # Identifies the collective.
    plane = IntColumn()
    local_index = IntColumn()  # This and the next column are indexes into the group's members.
    remote_index = IntColumn()
    size_bytes = IntColumn()
    link_type = IntColumn()
    is_copy = IntColumn()  # Its name is in `COPY_TASK_NAMES`, and it has `SDMA_TRANSPORT`.
    is_payload = IntColumn()  # It has `RDMA_PAYLOAD`.
    start = IntColumn()
    end = IntColumn()


class Transfers(ColumnTable):
    """The data that collectives moved over links."""

    row = IntColumn()  # The collective's row in its `Batch`.
    local_index = IntColumn()
    remote_index = IntColumn()
    transport = IntColumn()
    size_bytes = IntColumn()
    duration_ns = IntColumn()

    def select_collectives(self, rows: Ints) -> Transfers:
        """Return the transfers of the collectives `rows`, with `row` as an index into `rows`."""
        indexes = KeyTimeIndex(rows, np.zeros_like(rows)).find_latest(self.row, np.zeros_like(self.row))
        selected = self[np.flatnonzero(indexes >= 0)]
        selected.row[:] = indexes[indexes >= 0]
        return selected


def find_collectives(keys: Ints, ends: Ints, task_keys: Ints, task_starts: Ints) -> Ints:
    """Return the index of the first collective with each task's key that ends at or after its start, or -1.

    The replays of a graph's collective have the same key.
    """
    return KeyTimeIndex(keys, -ends).find_latest(task_keys, -task_starts)


def mark_point_to_point(op_names: Sequence[str]) -> Mask:
    """Return whether each of `op_names` is a send or a receive."""
    return np.array([bool(_POINT_TO_POINT.search(name)) for name in op_names], np.bool_)


def extract_transfers(tasks: LinkTasks, is_point_to_point: Mask) -> Transfers:
    """Return the transfers of `tasks`, whose times are in nanoseconds. `tasks.row` indexes `is_point_to_point`."""
    tasks = tasks[np.lexsort((tasks.end, tasks.start, tasks.plane, tasks.row))]
    is_valid = _is_member_index(tasks.local_index) & (tasks.size_bytes >= 0) & (tasks.size_bytes <= _MAX_TASK_BYTES)
    is_valid &= (tasks.start > 0) & (tasks.end >= tasks.start)
    first, payload_stop, last = _find_rdma_ranges(tasks, is_valid & (tasks.is_payload == 1), is_point_to_point)
    bounds = np.bincount(first, minlength=len(tasks) + 1) - np.bincount(last + 1, minlength=len(tasks) + 1)
    is_in_rdma_range = np.cumsum(bounds)[:-1] > 0
    copies = np.flatnonzero(is_valid & (tasks.is_copy == 1) & ~is_in_rdma_range)
    link_types = np.clip(tasks.link_type[copies], -1, len(_COPY_TRANSPORTS) - 1)
    cumulative_bytes = np.concatenate([[0], np.cumsum(tasks.size_bytes * is_valid)])
    heads = tasks[np.concatenate([copies, first])]
    transfers = Transfers.from_columns(
        len(heads),
        row=heads.row,
        local_index=heads.local_index,
        remote_index=np.where(_is_member_index(heads.remote_index), heads.remote_index, heads.local_index),
        transport=np.concatenate([_COPY_TRANSPORTS[link_types], np.full(len(first), Transport.RDMA)]),
        size_bytes=np.concatenate([tasks.size_bytes[copies], cumulative_bytes[payload_stop] - cumulative_bytes[first]]),
        duration_ns=tasks.end[np.concatenate([copies, last])] - heads.start,
    )
    return transfers[transfers.duration_ns >= 0]


def _is_member_index(values: Ints) -> Mask:
    return (values >= 0) & (values <= _MAX_MEMBER_INDEX)


def _find_rdma_ranges(tasks: LinkTasks, is_payload: Mask, is_point_to_point: Mask) -> Ints:
    """Return the first task, the exclusive end of the payload tasks, and the last task of each RDMA transfer.

    A payload task only posts a request, so the transfer ends with the notifications that follow it in its plane.
    """
    payloads = np.flatnonzero(is_payload)
    plane_ends = np.flatnonzero(mark_run_ends(tasks.row, tasks.plane))
    payload_ends = np.flatnonzero(mark_run_ends(tasks.row, tasks.plane, is_payload))
    stops = payload_ends[np.searchsorted(payload_ends, payloads)] + 1
    is_short = take_or_default(is_point_to_point, tasks.row[payloads])
    lasts = stops - 1 + np.where(is_short, _POINT_TO_POINT_NOTIFY_COUNT, _COLLECTIVE_NOTIFY_COUNT)
    is_complete = lasts <= plane_ends[np.searchsorted(plane_ends, payloads)]
    ranges, consumed_index = [], -1
    for first, stop, last in np.array([payloads, stops, lasts]).T[is_complete].tolist():
        if first > consumed_index:  # Each transfer consumes its notifications, so this cannot be vectorised.
            ranges.append((first, stop, last))
            consumed_index = last
    return np.array(ranges, np.int64).reshape(-1, 3).T
