"""The chip interface, which decodes device records into chip-independent tables."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

import numpy as np

from proftail.parsers.batch import Ints
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.device.pmu_events import CLASSIC_EVENTS, EventTable
from proftail.parsers.msprof.framing import Records
from proftail.parsers.msprof.layouts import RecordLayout

CONTEXT_BITS = 17
WHOLE_TASK = 1 << 16  # The context id of a task that is not a sub-task.
MAX_COUNTERS = 10


def make_task_key(task_id: Ints, context: Ints | int = WHOLE_TASK) -> Ints:
    """Return the key that joins host tasks, executions and counter records on one device."""
    return task_id << CONTEXT_BITS | context


def get_context_id(key: Ints) -> Ints:
    return key & ((1 << CONTEXT_BITS) - 1)


class TaskCategory(IntEnum):
    """The category of a task, derived from the hardware queue's task type."""

    CONTROL = 0  # Includes events and memory copies.
    COMPUTE = 1
    LEADS_COMMUNICATION = 2  # It runs on the main stream of a fused operator's communication.


class TaskEvents(ColumnTable):
    """The start and end events of executions."""

    key = IntColumn()
    thread = IntColumn()  # Distinguishes the parallel instances of a sub-task.
    tick = IntColumn()
    is_end = IntColumn()
    category = IntColumn(stored_key="work")


class PmuRecords(ColumnTable):
    """Hardware counter records."""

    key = IntColumn()
    end = IntColumn()  # The end tick, on chips that record it.
    core = IntColumn()  # 0 for cube or the only set, 1 for vector.
    part_count = IntColumn(stored_key="parts")  # The execution's number of task records, or 0 in a block record.
    is_secondary = IntColumn(stored_key="follows")  # 1 if `core` is not the execution's primary core type.
    overflowed = IntColumn()
    elapsed = IntColumn()  # Ticks, on chips where this is the core time.
    cycles = IntColumn()
    counts = IntColumn(MAX_COUNTERS)


@dataclass(frozen=True)
class Chip(ABC):
    """The record layouts and decoding rules of one chip model."""

    name: str
    events: EventTable = CLASSIC_EVENTS
    has_separate_cores: bool = False  # Cube and vector cores are separate, each with its own counters.
    has_sub_tasks: bool = False  # A mix kernel or fused launch is timed by sub-task records.
    # The vendor truncates start and end to nanoseconds. On other chips it rounds the duration.
    rounds_down: bool = False
    ai_cpu_in_track: bool = False  # AI CPU tasks are timed in `ts_track`, not in the task log.
    starts_early: bool = False  # A task's counters may start while its predecessor on the stream still runs.

    log_stream: ClassVar[str]
    log_layout: ClassVar[RecordLayout]
    pmu_stream: ClassVar[str]
    pmu_layout: ClassVar[RecordLayout]
    step_layout: ClassVar[RecordLayout] = layouts.TRACK_STEP
    counter_count: ClassVar[int] = 8
    sequence_shift: ClassVar[int] = 6  # The bit offset of the four-bit sequence number in a record's header.
    encodes_ids: ClassVar[bool] = False  # Decoding depends on the run's id encoding.
    counters_have_ticks: ClassVar[bool] = True
    counters_have_core_time: ClassVar[bool] = False
    task_id_mask: ClassVar[int] = 0xFFFF
    has_mix_columns: ClassVar[bool] = True

    def make_task_id(self, stream: Ints, task: Ints) -> Ints:
        """Return the device's task id for the host's `stream` and 32-bit `task` number."""
        return (stream & 0xFFFF) << 16 | task & 0xFFFF

    def decode_ai_cpu_ids(self, records: Records, has_expanded_ids: bool) -> Ints:
        """Return the task ids of `records` that the AI CPU wrote."""
        return self.make_task_id(records["stream"].astype(np.int64), records["task"].astype(np.int64))

    def get_stream_id(self, key: Ints) -> Ints:
        """Return the stream id for each `key`, or -1 if this chip's records omit it."""
        return key >> CONTEXT_BITS + 16

    @abstractmethod
    def decode_task_events(self, records: Records, has_expanded_ids: bool) -> TaskEvents:
        """Return the start and end events in the task log's `records`, in file order."""

    @abstractmethod
    def decode_counter_records(self, records: Records, has_expanded_ids: bool) -> PmuRecords:
        """Return the per-task counter records in `records`, in file order."""
