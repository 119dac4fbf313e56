"""Pairs a device's start and end records into executions."""

from typing import ClassVar

import numpy as np

from proftail.common.arrays import mark_run_ends
from proftail.parsers.base import ParserOutput
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof.chips.base import CONTEXT_BITS, TaskEvents
from proftail.parsers.msprof.host.task_metadata import TaskMetadata
from proftail.parsers.state import Stateful

MAX_DURATION_SECONDS = 24 * 3600  # A longer duration indicates a corrupt tick.
_MAX_OPEN = 16_384


class TaskExecutions(ColumnTable):
    key = IntColumn()
    start = IntColumn()
    end = IntColumn()
    category = IntColumn(stored_key="work")


class JoinedRows(TaskMetadata):
    """Executions joined with their host task's metadata."""

    start = IntColumn()
    end = IntColumn()
    is_emitted = IntColumn(stored_key="timed")  # 1 if already emitted, and buffered only for its counters.
    number = IntColumn()  # A collective's sequence number in its group.
    replay = IntColumn()


class EventPairer(Stateful):
    """Pairs start and end events, and buffers the starts that have no end yet."""

    SAVED: ClassVar = {"open": "open_starts", "last_tick": "last_tick"}

    def __init__(self) -> None:
        self.open_starts = TaskEvents()
        self.last_tick = 0

    def pair_events(self, events: TaskEvents, mhz: float, output: ParserOutput) -> TaskExecutions:
        """Return the executions that `events` complete, ordered by end event."""
        if not len(events):
            return TaskExecutions()
        self.last_tick = int(events.tick[-1])
        events = self.open_starts + events
        keys = events.key | (events.thread & 0x3FFF) << (32 + CONTEXT_BITS)
        order = np.argsort(keys, kind="stable")
        is_end, last_of_key = events.is_end[order] == 1, mark_run_ends(keys[order])
        paired = np.flatnonzero(~last_of_key[:-1] & ~is_end[:-1] & is_end[1:])
        start_indexes = np.full(len(events), -1)
        start_indexes[order[paired + 1]] = order[paired]
        ends = np.flatnonzero(start_indexes >= 0)
        executions = TaskExecutions.from_columns(
            len(ends),
            key=events.key[ends],
            start=events.tick[start_indexes[ends]],
            end=events.tick[ends],
            category=events.category[ends],
        )
        ticks = executions.end - executions.start
        executions = executions[(ticks >= 0) & (ticks < MAX_DURATION_SECONDS * mhz * 1e6)]
        self.open_starts = events[np.sort(order[last_of_key & ~is_end])[-_MAX_OPEN:]]
        if unpaired_count := len(events) - len(self.open_starts) - 2 * len(executions):
            output.dropped_records["unpaired_task_record"] += unpaired_count
        return executions

    def drop_incomplete(self, output: ParserOutput) -> None:
        """Drop the buffered start events, whose end events will never arrive."""
        if len(self.open_starts):
            output.dropped_records["unpaired_task_record"] += len(self.open_starts)
        self.open_starts = TaskEvents()
