"""Reads a database's run metadata and indexes its executions by start time."""

from pathlib import PurePath

import numpy as np

from proftail.common.arrays import group_rows, take_or_default
from proftail.parsers.batch import UNKNOWN, Communicator, DeviceInfo, Ints
from proftail.parsers.database.counters import DatabaseCounters
from proftail.parsers.database.tables import ReadOnlyDatabase, UnreadableDatabaseError
from proftail.parsers.database.transfers import read_transfers
from proftail.parsers.msprof.framework import MAX_FILE_BYTES, MAX_RANK, FrameworkMetadata, compute_group_key
from proftail.parsers.text.streams import MAX_DEVICES
from proftail.parsers.transfers import Transfers

MAX_EXECUTIONS = 5_000_000  # Building the index temporarily takes 80 bytes per execution.
MAX_STEPS = 100_000
COMPUTE_TABLE, SCHEDULE_TABLE = "COMPUTE_TASK_INFO", "COMMUNICATION_SCHEDULE_TASK_INFO"
COLLECTIVE_TABLE, HOST_CALL_TABLE = "COMMUNICATION_OP", "CANN_API"
_TRANSFERS = "COMMUNICATION_TASK_INFO"
_MAX_COMMUNICATORS = 256
_GROUP_INFO_KEY = "parallel_group_info"
_MAX_CLOCK_CHANGES = 1_000_000
NO_ID = 2**32 - 1  # The model or context id that means "none".
# The values of `TASK.taskType` that always have a row in `COMPUTE_TABLE`. Some AI CPU tasks have none.
_KERNEL_TASK_TYPES = (
    "'KERNEL_AICORE', 'KERNEL_AIVEC', 'KERNEL_SIMT', 'KERNEL_MIX_AIC', 'KERNEL_MIX_AIV', 'MIX_AIC', 'MIX_AIV'"
)


class DatabaseIndex:
    """Run metadata and an index of 24 bytes per execution. The constructor raises one of `DATABASE_ERRORS`."""

    def __init__(self, tables: ReadOnlyDatabase, reads_transfers: bool = False) -> None:
        _check_finished(tables)
        self.transfers = read_transfers(tables) if reads_transfers else Transfers()  # None past `MAX_LINK_TASKS`.
        self.hostname = str(_read_first_value(tables, "HOST_INFO", "hostName") or "")[:255]
        self._devices = _read_devices(tables, self.hostname)
        self.counters = DatabaseCounters(tables, 2 * MAX_EXECUTIONS)
        rowid, start_ns, task = _read_kernel_index(tables)
        self.counter_rowids = self.counters.locate_records(tables, task)
        del task
        collectives = _read_optional_table(tables, COLLECTIVE_TABLE, "rowid startNs", MAX_EXECUTIONS + 1)
        if len(rowid) + collectives.shape[1] > MAX_EXECUTIONS:
            raise UnreadableDatabaseError(
                f"the database exceeds the limit of {MAX_EXECUTIONS:,} kernels and collectives"
            )
        start_ns = np.concatenate([start_ns, collectives[1]])
        order = np.argsort(start_ns, kind="stable")
        self.start_ns = start_ns[order]
        del start_ns
        self.rowid = np.concatenate([rowid, ~collectives[0]])[order]  # Collectives are stored as ~rowid.
        del rowid
        self.counter_rowids = np.concatenate([self.counter_rowids, np.full(collectives.shape[1], -1)])[order]
        self.collective_devices = _read_collective_devices(tables)
        session_starts = _read_optional_table(tables, "SESSION_TIME_INFO", "startTimeNs", 1)[0]
        self.session_start_ns = max(int(session_starts[0]), 0) if len(session_starts) else 0
        steps = _read_optional_table(tables, "STEP_TIME", "id startNs endNs", MAX_STEPS)
        steps = steps[:, (steps[0] >= 0) & (steps[1] > 0) & (steps[2] >= steps[1])]
        self.steps = steps[:, np.argsort(steps[1])]
        self.call_count = (
            tables.fetch_rows(f"SELECT count(*) FROM {HOST_CALL_TABLE}")[0][0]
            if tables.has_table(HOST_CALL_TABLE)
            else 0
        )
        clock = _read_optional_table(tables, "AICORE_FREQ", "deviceId timestampNs freq", _MAX_CLOCK_CHANGES)
        clock = clock[:, np.argsort(clock[1])]
        self._frequencies = {device: clock[1:, rows] for device, rows in group_rows(clock[0])}

    @property
    def buffered_bytes(self) -> int:
        return 24 * len(self.rowid) + 100 * len(self.collective_devices)

    def get_device(self, device_id: int) -> DeviceInfo:
        return self._devices.get(device_id) or DeviceInfo(device_id, hostname=self.hostname)

    def find_steps(self, time_ns: Ints) -> Ints:
        """Return the id of the step that contains each of `time_ns`, or `UNKNOWN`."""
        step_id, start, end = self.steps
        index = np.searchsorted(start, time_ns, "right") - 1
        return np.where(time_ns <= take_or_default(end, index, -1), take_or_default(step_id, index, UNKNOWN), UNKNOWN)

    def find_frequency_mhz(self, device: int, time_ns: Ints) -> Ints:
        """Return the core frequency of `device` at each of `time_ns`, or 0 where it is unknown."""
        change_ns, megahertz = self._frequencies.get(device, np.zeros((2, 0), np.int64))
        return np.maximum(take_or_default(megahertz, np.searchsorted(change_ns, time_ns, "right") - 1), 0)


def _check_finished(tables: ReadOnlyDatabase) -> None:
    """Raise `UnreadableDatabaseError` if the executions refer to a table or name that the analyser has not written."""
    if not tables.has_table("STRING_IDS") or not tables.fetch_rows("SELECT 1 FROM STRING_IDS LIMIT 1"):
        raise UnreadableDatabaseError("it is unfinished: STRING_IDS, which is written last, is missing or empty")
    for table, column in ((COMPUTE_TABLE, "name"), (COLLECTIVE_TABLE, "opName")):
        query = f"SELECT 1 FROM {table} WHERE {column} NOT IN (SELECT id FROM STRING_IDS) LIMIT 1"
        if tables.has_table(table, column) and tables.fetch_rows(query):
            raise UnreadableDatabaseError(f"it is unfinished: STRING_IDS lacks names that {table} refers to")
    if (
        _read_first_value(tables, COMPUTE_TABLE, "globalTaskId") is not None
        and _read_first_value(tables, "TASK", "globalTaskId") is None
    ):
        raise UnreadableDatabaseError(f"it is unfinished: {COMPUTE_TABLE} has rows, but TASK is missing or empty")


def _read_optional_table(tables: ReadOnlyDatabase, table: str, columns: str, limit: int) -> Ints:
    """Return up to `limit` rows of the space-separated `columns`, or no rows if `table` does not exist."""
    if not tables.has_table(table):
        return np.zeros((len(columns.split()), 0), np.int64)
    return tables.fetch_integers(columns.split(), f"{table} LIMIT {limit}")


def _read_first_value(tables: ReadOnlyDatabase, table: str, column: str) -> object:
    rows = tables.fetch_rows(f"SELECT {column} FROM {table} LIMIT 1") if tables.has_table(table, column) else []
    return rows[0][0] if rows else None


def _read_kernel_index(tables: ReadOnlyDatabase) -> tuple[Ints, Ints, Ints]:
    """Return the `TASK` row id, start time and global task id of each kernel, sorted by start time."""
    if not tables.has_table("TASK"):
        return np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64)
    conditions = [
        f"globalTaskId IN (SELECT globalTaskId FROM {table})"
        for table in (COMPUTE_TABLE, SCHEDULE_TABLE)
        if tables.has_table(table)
    ]
    is_kernel = " OR ".join([*conditions, _build_launched_kernel_condition(tables)])
    source = f"TASK NOT INDEXED WHERE rowid >= 0 AND ({is_kernel}) LIMIT {MAX_EXECUTIONS + 1}"
    rowid, start_ns, task = tables.fetch_integers(("rowid", "startNs", "globalTaskId"), source)
    order = np.argsort(start_ns, kind="stable")
    return rowid[order], start_ns[order], task[order]


def _build_launched_kernel_condition(tables: ReadOnlyDatabase) -> str:
    """Return an SQL condition for the `TASK` rows that the host launched as kernels, with or without task info.

    It excludes the tasks of a collective, and the parent task of a kernel that is timed by its sub-task.
    """
    # Text instead of a row value, for which SQLite scans the whole subquery after each miss.
    task_key = "printf('%d %d %d %d', deviceId, streamId, taskId, connectionId)"
    conditions = [
        f"taskType IN (SELECT id FROM STRING_IDS WHERE value IN ({_KERNEL_TASK_TYPES}))",
        "connectionId >= 0",
        f"(contextId != {NO_ID} OR {task_key} NOT IN (SELECT {task_key} FROM TASK WHERE contextId != {NO_ID}))",
        *(
            f"{column} IN (SELECT {column} FROM {table}) IS NOT 1"
            for table, column in ((COLLECTIVE_TABLE, "connectionId"), ("COMMUNICATION_TASK_INFO", "globalTaskId"))
            if tables.has_table(table, column)
        ),
    ]
    return " AND ".join(conditions)


def _read_devices(tables: ReadOnlyDatabase, hostname: str) -> dict[int, DeviceInfo]:
    """Return each device's chip, rank and communicators, by device id."""
    ranks = dict(_read_optional_table(tables, "RANK_DEVICE_MAP", "deviceId rankId", MAX_DEVICES).T.tolist())
    query = f"SELECT id, name FROM NPU_INFO LIMIT {MAX_DEVICES}"
    names = dict(tables.fetch_rows(query)) if tables.has_table("NPU_INFO") else {}
    metadata, devices = FrameworkMetadata(PurePath()), {}
    if tables.has_table("META_DATA"):  # torch_npu copies its profiler_metadata.json here.
        value = f"substr(value, 1, {MAX_FILE_BYTES})"
        for (text,) in tables.fetch_rows(f"SELECT {value} FROM META_DATA WHERE name = '{_GROUP_INFO_KEY}' LIMIT 1"):
            metadata.feed_bytes("", f'{{"{_GROUP_INFO_KEY}": {text}}}'.encode())
    communicators = _read_group_sizes(tables)
    for device_id in ranks.keys() | names.keys():
        name, rank = str(names.get(device_id)), ranks.get(device_id, -1)
        chip = name.removeprefix("Ascend")[:32] if name.startswith("Ascend") else ""
        device = DeviceInfo(
            device_id, chip, rank if rank >= 0 else None, hostname=hostname, communicators=communicators
        )
        devices[device_id] = metadata.annotate_device(device)
    return devices


def _read_group_sizes(tables: ReadOnlyDatabase) -> tuple[Communicator, ...]:
    """Return each communicator with the size that the highest peer index of its tasks implies."""
    if not all(tables.has_table(_TRANSFERS, column) for column in ("groupName", "dstRank")):
        return ()
    source = f"{_TRANSFERS} WHERE dstRank BETWEEN 0 AND {MAX_RANK} GROUP BY groupName LIMIT {_MAX_COMMUNICATORS}"
    string_ids, max_indexes = tables.fetch_integers(("groupName", "max(dstRank)"), source)
    names = tables.fetch_strings(string_ids)
    pairs = zip(string_ids.tolist(), max_indexes.tolist(), strict=True)
    return tuple(Communicator(compute_group_key(names[string_id]), min_size=index + 1) for string_id, index in pairs)


def _read_collective_devices(tables: ReadOnlyDatabase) -> dict[int, int]:
    """Map connection ids to devices. In schema 1.0 only a collective's tasks, with its connection id, have one."""
    if (
        not tables.has_table(COLLECTIVE_TABLE)
        or tables.has_table(COLLECTIVE_TABLE, "deviceId")
        or not tables.has_table("TASK")
    ):
        return {}
    (devices,) = tables.fetch_integers(["deviceId"], "(SELECT DISTINCT deviceId FROM TASK LIMIT 2)")
    if len(devices) == 1:
        return {UNKNOWN: int(devices[0])}  # The default for every connection id.
    launches = f"TASK WHERE connectionId IN (SELECT connectionId FROM {COLLECTIVE_TABLE})"
    distinct = f"(SELECT DISTINCT connectionId, deviceId FROM {launches})"
    return dict(tables.fetch_integers(("connectionId", "deviceId"), distinct).T.tolist())
