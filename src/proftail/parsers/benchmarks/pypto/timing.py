"""Parses a timing file, which lists the tasks of one launch by core."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypedDict

import numpy as np
from numpy.typing import NDArray

from proftail.parsers.base import ParserOutput, ReadStatus
from proftail.parsers.benchmarks.pypto.fields import (
    VALUE_ERRORS,
    JsonFile,
    build_task_key,
    require_integer,
    sanitize_name,
)

MAX_TASKS = 2_000_000  # PyPTO keeps 10,000 for each core.
MAX_LANES = 4096
AI_CORES = ("AIC", "AIV")
HUB = "HUB"  # Scheduling nodes, not kernels.
DEVICE_RATES = (50, 1000)  # Ticks per microsecond on Atlas A2 and A3, and on Ascend 950.
_MAX_ATLAS_CUBE_CORES = 25  # Ascend 950 has more.

_CORE_INDEX_PATH = "[].blockIdx"
_LANE_PATH, _CORE_TYPE_PATH, _TASK_PATH = "[]", "[].coreType", "[].tasks[]"
KEY, START, END, LANE = range(4)


class Launch(TypedDict):
    tasks: NDArray[np.uint64]  # One row per task: KEY, START and END in ticks, and LANE.
    core_types: list[str]  # By lane.
    simulated: bool
    implied_rate: int | None  # Ticks per microsecond, if the core indexes identify the chip.


class TimingFile(JsonFile):
    SAVED: ClassVar[Mapping[str, str]] = {
        "json": "json",
        "parts": "parts",
        "count": "task_count",
        "core_types": "core_types",
        "core_type": "core_type",
        "core_index": "core_index",
        "implied_rate": "implied_rate",
    }
    PATHS = (_CORE_INDEX_PATH, _CORE_TYPE_PATH, _TASK_PATH)
    simulated = False

    def reset_state(self) -> None:
        super().reset_state()
        self.parts: list[NDArray[np.uint64]] = []
        self.task_count = 0
        self.core_types: list[str] = []
        self.core_type = ""  # The type of the lane being parsed.
        self.core_index = -1
        self.implied_rate: int | None = None

    def parse_available(self, output: ParserOutput, progress: ReadStatus) -> Launch | None:
        """Return the launch once, when the file is complete and has at least one task; otherwise None."""
        tasks: list[tuple[int, int, int, int]] = []
        for path, value in self.json.read_values(output, progress):
            if path == _TASK_PATH:
                tasks += self._parse_task(output, value)
            elif path == _CORE_TYPE_PATH:
                self.core_type = re.sub(r"_\d+$", "", sanitize_name(value))  # Old releases wrote `AIC_0`, `AIC_1`.
            elif path == _CORE_INDEX_PATH:
                self.core_index = value if isinstance(value, int) and 0 <= value < MAX_LANES else -1
            elif path == _LANE_PATH and len(self.core_types) < MAX_LANES:
                self.core_types.append(self.core_type)
                self.implied_rate = self.implied_rate or _infer_rate(self.core_type, self.core_index)
                self.core_type, self.core_index = "", -1
        if tasks:
            self.parts.append(np.array(tasks, np.uint64))
        if self.json.status == "open" or not self.parts:
            return None
        parts, self.parts = self.parts, []
        if self.json.status == "broken":
            output.dropped_records["bad_json"] += self.task_count
            return None
        output.record_count += self.task_count
        rows = np.concatenate(parts)
        return Launch(tasks=rows, core_types=self.core_types, simulated=self.simulated, implied_rate=self.implied_rate)

    def _parse_task(self, output: ParserOutput, task: Any) -> list[tuple[int, int, int, int]]:
        """Return a list with the row for `task`, or an empty list if the task is rejected."""
        if self.task_count >= MAX_TASKS or len(self.core_types) >= MAX_LANES:
            message = f"more than {MAX_TASKS} tasks or {MAX_LANES} cores: the remainder is dropped"
            self.json.reject_value(output, message, "over_limit")
            return []
        try:
            key = build_task_key(task.get("seqNo", 0), task["taskId"])
            start, end = require_integer(task["execStart"], 0, 2**64), require_integer(task["execEnd"], 0, 2**64)
        except VALUE_ERRORS:
            self.json.reject_value(output, "a task needs integers for taskId, execStart and execEnd")
            return []
        if end < start:
            self.json.reject_value(output, "a task ends before it starts")
            return []
        self.task_count += 1
        return [(key, start, end, len(self.core_types))]


def _infer_rate(core_type: str, core_index: int) -> int | None:
    """Return the tick rate of the only chip family that has a `core_type` core at `core_index`, or None.

    A chip with N cube cores numbers them from 0, and its 2N vector cores from N.
    """
    if core_type == "AIV" and 0 <= core_index <= _MAX_ATLAS_CUBE_CORES:
        return DEVICE_RATES[0]
    if core_type in AI_CORES and core_index >= _MAX_ATLAS_CUBE_CORES * (1 if core_type == "AIC" else 3):
        return DEVICE_RATES[1]
    return None
