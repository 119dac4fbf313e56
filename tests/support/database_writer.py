"""Writes the database that the vendor's analyser would produce for a simulated level-1 job."""

import csv
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

from proftail.simulator.counters import CORE_MHZ
from proftail.simulator.job import Job
from proftail.simulator.truth import GroundTruth
from tests.support.op_summary_writer import write_op_summary

_NONE = 2**32 - 1
_LAUNCH_NS = 3000  # The duration of a launch, and the delay from its end to its task's start.
_TENSORS = [f"{s} {p}" for s in ("Input", "Output") for p in ("Formats", "Data Types", "Shapes")]
_TABLES = {
    "SESSION_TIME_INFO": "startTimeNs, endTimeNs",
    "NPU_INFO": "id, name",
    "HOST_INFO": "hostUid, hostName",
    "RANK_DEVICE_MAP": "rankId, deviceId",
    "AICORE_FREQ": "deviceId, timestampNs, freq",
    "TASK": "startNs, endNs, deviceId, connectionId, globalTaskId, taskType, contextId, streamId, taskId, modelId",
    "COMPUTE_TASK_INFO": "name, globalTaskId INTEGER PRIMARY KEY, taskType, opType, blockNum, "
    "mixBlockNum, opState, hf32Eligible, inputFormats, inputDataTypes, inputShapes, "
    "outputFormats, outputDataTypes, outputShapes",
    "COMMUNICATION_SCHEDULE_TASK_INFO": "name, globalTaskId INTEGER PRIMARY KEY, taskType, opType",
    "COMMUNICATION_OP": "opName, startNs, endNs, connectionId, opType, deviceId",
    "CANN_API": "startNs, endNs, type, globalTid, connectionId INTEGER PRIMARY KEY, name",
    "TASK_PMU_INFO": "globalTaskId, name, value",
}


def write_database(
    path: Path, job: Job, *, seconds: float | None = None, kernels: int | None = None, keep_executions: bool = True
) -> GroundTruth:
    """Write the rows of `write_op_summary` in schema 1.2 and return the ground truth.

    The only host calls are synthetic launches.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as directory, closing(sqlite3.connect(path)) as database:
        export = Path(directory, "op_summary.csv")
        truth = write_op_summary(export, job, seconds=seconds, kernels=kernels, keep_executions=keep_executions)
        with export.open(newline="") as file, database:
            _DatabaseWriter(database, job).write_tables(csv.DictReader(file))
    truth.paths = [path]
    return truth


class _DatabaseWriter:
    def __init__(self, database: sqlite3.Connection, job: Job) -> None:
        self._database = database
        self._job = job
        self._strings: dict[str, int] = {}
        self._graph_tasks: dict[tuple[str, ...], int] = {}  # All replays of a task share one id.

    def write_tables(self, rows: csv.DictReader[str]) -> None:
        job, execute = self._job, self._database.execute
        execute("PRAGMA synchronous = OFF")
        for table, columns in _TABLES.items():
            execute(f"CREATE TABLE {table} ({columns})")
        counters = [name for name in rows.fieldnames or () if name.startswith(("aic", "aiv_"))]
        fields = ", ".join(f"c{number}" for number in range(len(counters)))
        execute(f"CREATE TEMP TABLE records (device, task, {fields})")
        self._insert_row("SESSION_TIME_INFO", job.start_ns, None)
        self._insert_row("HOST_INFO", "0", job.hostname)
        for number, row in enumerate(rows):
            task = self._insert_task(number, row)
            if task is not None and row[counters[0]] != "N/A":
                self._insert_row("records", int(row["Device_id"]), task, *(row[c] for c in counters))
        for device in range(job.devices):
            self._insert_row("NPU_INFO", device, "Ascend910B")
            self._insert_row("RANK_DEVICE_MAP", -1, device)
            self._insert_row("AICORE_FREQ", device, job.start_ns, CORE_MHZ)
            for number, column in enumerate(counters):
                name, factor = _get_counter_name_and_scale(column)
                values = f"task, {self._intern_string(name)}, c{number} * {factor}"
                source = f"records WHERE device = {device} ORDER BY rowid"
                execute(f"INSERT INTO TASK_PMU_INFO SELECT {values} FROM {source}")
        execute("CREATE TABLE STRING_IDS (id INTEGER PRIMARY KEY, value TEXT)")
        for text, number in self._strings.items():
            self._insert_row("STRING_IDS", number, text)

    def _insert_task(self, number: int, row: dict[str, str]) -> int | None:
        """Insert one `op_summary` row and return its global task id, or None for a collective."""
        start = int(Decimal(row["Task Start Time(us)"]) * 1000)
        end = start + round(float(row["Task Duration(us)"]) * 1000)
        device, model = int(row["Device_id"]), int(row["Model ID"])
        name, task_type, op_type = self._intern_columns(row, "Op Name", "Task Type", "OP Type")
        launch = start - _LAUNCH_NS
        self._insert_row("CANN_API", launch - _LAUNCH_NS, launch, 10000, 1, number, self._intern_string("launch"))
        if row["Task ID"] == "N/A":
            self._insert_row("COMMUNICATION_OP", name, start, end, number, op_type, device)
            return None
        task = number
        if model != _NONE:
            key = row["Device_id"], row["Stream ID"], row["Task ID"]
            task = self._graph_tasks.setdefault(key, number)
        context = _NONE if row["Context ID"] == "N/A" else int(row["Context ID"])
        identity = context, int(row["Stream ID"]), int(row["Task ID"]), model
        self._insert_row("TASK", start, end, device, number, task, task_type, *identity)
        if task == number and row["Op Name"].endswith("AicpuKernel"):
            self._insert_row("COMMUNICATION_SCHEDULE_TASK_INFO", name, task, task_type, op_type)
        elif task == number and row["Op Name"] != "N/A":
            blocks = (int(row[c].replace("N/A", "0")) for c in ("Block Num", "Mix Block Num"))
            texts = self._intern_columns(row, "OP State", "HF32 Eligible", *_TENSORS)
            self._insert_row("COMPUTE_TASK_INFO", name, task, task_type, op_type, *blocks, *texts)
        return task

    def _insert_row(self, table: str, *values: Any) -> None:
        self._database.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values)

    def _intern_string(self, text: str) -> int:
        return self._strings.setdefault(text, len(self._strings))

    def _intern_columns(self, row: dict[str, str], *columns: str) -> Iterator[int]:
        return (self._intern_string(row[column]) for column in columns)


def _get_counter_name_and_scale(column: str) -> tuple[str, int]:
    """Return the database's name for `column` and the factor to its unit; its times are in nanoseconds."""
    name = {"aicore_time(us)": "aic_total_time", "aiv_time(us)": "aiv_total_time"}.get(column)
    return name or column.removesuffix("(us)"), 1000 if column.endswith("(us)") else 1
