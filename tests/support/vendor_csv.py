"""Reads the vendor's CSV files as lists of dicts, and generates small synthetic ones."""

import csv
import random
from itertools import count

from tests.support.requirements import require_shared_path

NAME, START, DURATION = "Op Name", "Task Start Time(us)", "Task Duration(us)"
REAL = (
    *("310b-lpnorm-shapes", "910b-ascendc-matmul", "910b-ascendc-matmul-long", "910b-eye-shapes"),
    *("910b-pypto-mix", "910b-spmm-l2cache", "910b-torch-add-multislice", "910b-torch-qwen"),
    *("910b-ge-b1", "910b-ge-b8"),
)
CONSTRUCTED = (
    *("310p-hwts", "910a-hwts", "910b-aclgraph-256", "910b-aclgraph-variable", "910b-ge-graph"),
    *("910b-taskid-wrap", "910b-two-devices-hccl", "950-aclgraph", "950-eager"),
)
CAPTURES = [*(f"captures/{name}" for name in REAL), *(f"constructed/{n}" for n in CONSTRUCTED)]

_CURRENT_COLUMN_NAMES = {
    "Name": NAME,
    "Type": "OP Type",
    "Accelerator Core": "Task Type",
    "Start Time(us)": START,
    "Duration(us)": DURATION,
    "Wait Time(us)": "Task Wait Time(us)",
    "Block Dim": "Block Num",
    "Mix Block Dim": "Mix Block Num",
}


def read_rows(path):
    """Return the rows of `path`, with the column names of the current `op_summary` format."""
    with path.open(newline="") as file:
        return [{_CURRENT_COLUMN_NAMES.get(k, k): v for k, v in row.items()} for row in csv.DictReader(file)]


def read_expected_rows(capture):
    return read_rows(require_shared_path(f"{capture}/expected/op_summary.csv"))


def is_collective(row):
    return row["Task Type"] in ("COMMUNICATION", "HCCL")


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, dict.fromkeys(k for row in rows for k in row), restval="N/A")
        writer.writeheader()
        writer.writerows(rows)
    return path


def scale_durations(rows, name, factor):
    """Return `rows` with the duration of every kernel whose name contains `name` multiplied by `factor`."""
    return [row | {DURATION: f"{float(row[DURATION]) * factor:.3f}"} if name in row[NAME] else row for row in rows]


class RowGenerator:
    """Generates consecutive kernel rows, with seeded duration noise of 2% by default."""

    def __init__(self):
        self._random = random.Random(0)
        self._task_ids = count()
        self._time_us = 1_780_000_000_000_000

    def __call__(self, name, us, calls=40, shape="64,64", noise=0.02, **cells):
        rows = []
        for _ in range(calls):
            duration = us * self._random.lognormvariate(0, noise)
            row = {
                "Device_id": 0,
                "Task ID": next(self._task_ids),
                "Stream ID": 1,
                NAME: name,
                "OP Type": name,
                "Task Type": "AI_CORE",
                START: f"{self._time_us}.000\t",
                DURATION: f"{duration:.3f}",
                "Block Num": 8,
            }
            if shape:
                row |= {"Input Shapes": f'"{shape}"', "Input Data Types": "FLOAT16"}
                row |= {"Input Formats": "ND"}
            rows.append(row | cells)
            self._time_us += 2 * round(us) + 1
        return rows
