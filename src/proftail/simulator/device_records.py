"""Encodes what one device writes: task logs, counters and task-id flips."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from proftail.parsers.msprof import layouts
from proftail.simulator.counters import CORE_MHZ, CounterModel, is_cube_primary
from proftail.simulator.job import Job
from proftail.simulator.metadata_files import to_device_ticks
from proftail.simulator.model import CONTROL_STREAM, TICK_NS, Executions
from proftail.simulator.op_catalog import OpTable
from proftail.simulator.ops import OpCoreType, RuntimeTaskType, get_op_indexes
from proftail.simulator.records import Records, StreamTasks, TaskExpander, build_records, repeat_indexes

# An end record's type is its start's plus 1.
_TASK_START, _SUB_TASK_START, _TASK_COUNTERS, _BLOCK_COUNTERS = 0, 34, 40, 41
_CUBE_TYPE, _VECTOR_TYPE, _FFTS_PLUS_TYPE = 0, 1, 4
_FLIP_TAG, _DESTROYED = 14, 0xFFFF
_PLACEHOLDER = 3
_IDLE_MHZ = 800
_SUB_TYPES: dict[OpCoreType | None, int] = {OpCoreType.MIX_AIC: 6, OpCoreType.MIX_AIV: 7}
_SQE_TYPES = {
    RuntimeTaskType.KERNEL_AICPU: 1,
    RuntimeTaskType.EVENT_RECORD: 4,
    RuntimeTaskType.EVENT_WAIT: 5,
    RuntimeTaskType.NOTIFY_RECORD: 6,
    RuntimeTaskType.NOTIFY_WAIT: 7,
    RuntimeTaskType.MODEL_EXECUTE: _PLACEHOLDER,
    RuntimeTaskType.MEMCPY_ASYNC: 11,
}


class DeviceEncoder:
    """Encodes executions as the records of their device's streams."""

    def __init__(self, job: Job, catalog: OpTable, expander: TaskExpander | None = None) -> None:
        self._job = job
        self._expander = expander or TaskExpander(catalog)
        self._counters = CounterModel(catalog)
        self._sub_type = catalog.build_column(lambda op: _SUB_TYPES.get(op.core, 0))
        self._sqe_type = catalog.build_column(lambda op: _SQE_TYPES.get(op.runtime, 0))
        self._cube = catalog.build_column(is_cube_primary)
        self._counter_records = catalog.build_column(lambda op: bool(op.blocks) + op.blocks * op.mix_ratio)
        # Ticks by which a task extends beyond its sub-task at each end. Two margins fit in the shortest gap.
        self._margin = min(int(catalog.gap_ns / 4 // TICK_NS), 40)
        self._record_counts: dict[tuple[int, str], int] = {}

    def encode_executions(self, device: int, executions: Executions) -> tuple[dict[str, Records], NDArray[np.int64]]:
        """Return records by stream name, and the task log offset at which each execution's records end.

        A device's executions must be passed in order.
        """
        tasks = self._expander.expand_tasks(executions)
        words = self._encode_id_words(tasks)
        log, owner = self._encode_task_log(device, tasks, words)
        last = np.zeros(len(executions) + 1, np.int64)
        np.maximum.at(last, owner, np.arange(len(log)))
        end_offsets = (self._record_counts.get((device, "stars_soc"), 0) + last[:-1] + 1) * log.itemsize
        streams = {"stars_soc": log}
        if self._job.counters:
            order = np.argsort(tasks.rows["end"], kind="stable")
            rows = tasks.rows.take(order)
            streams["ffts_profile"] = self._encode_counter_log(device, rows, words[:, order])
        for name, records in streams.items():
            self._set_sequence_numbers(device, name, records)
        flipped = tasks.rows[tasks.after_flip]
        ticks = to_device_ticks(device, flipped["start"]) - self._margin - 1
        streams["ts_track"] = _encode_flips(ticks, flipped["stream"], tasks.wraps[tasks.after_flip], 0)
        return streams, end_offsets

    def encode_control_tasks(self, device: int, nanoseconds: int, ids: list[int]) -> Records:
        """Return the task log records of the profiler's own tasks `ids`, which last one tick each."""
        ticks = np.arange(2 * len(ids))
        records = build_records(
            layouts.STARS_TASK,
            len(ticks),
            head=_TASK_START + ticks % 2 | _PLACEHOLDER << 10,
            stream=CONTROL_STREAM,
            task=np.repeat(ids, 2),
            tick=to_device_ticks(device, nanoseconds + ticks * TICK_NS),
        )
        self._set_sequence_numbers(device, "stars_soc", records)
        return records

    def encode_final_records(self, device: int, nanoseconds: int) -> dict[str, Records]:
        """Return the final records: the destruction of the profiler's stream, and the core frequency history."""
        *changes, end = to_device_ticks(device, np.array([-(10**9), 0, nanoseconds])).tolist()
        frequency = build_records(layouts.FREQUENCY, 1, count=2)
        frequency["entries"][0, :4] = changes[0], _IDLE_MHZ, changes[1], CORE_MHZ
        destroyed = _encode_flips(np.array([end]), CONTROL_STREAM, _DESTROYED, _DESTROYED)
        return {"ts_track": destroyed, "lpmInfoConv": frequency}

    def _set_sequence_numbers(self, device: int, name: str, records: Records) -> None:
        """Set the 4-bit sequence numbers of `records`, continuing those of stream `name`."""
        record_count = self._record_counts.get((device, name), 0)
        records["head"] |= (np.arange(record_count, record_count + len(records)) % 16 << 6).astype(np.uint16)
        self._record_counts[device, name] = record_count + len(records)

    def _encode_id_words(self, tasks: StreamTasks) -> NDArray[Any]:
        """Return the stream word and the task word of each task. A mix kernel has its ids swapped."""
        stream, task = tasks.rows["stream"], tasks.ids
        mark, low = (0x8000, 0x7FFF) if self._job.expanded_ids else (0x2000, 0x0FFF)
        swapped = (mark | task & low, task & ~low | stream)
        is_sub_task = self._sub_type[get_op_indexes(tasks.rows)] > 0
        return np.where(is_sub_task, swapped, (stream, task))

    def _encode_task_log(
        self, device: int, tasks: StreamTasks, words: NDArray[Any]
    ) -> tuple[Records, NDArray[np.int64]]:
        """Return the records in time order, and the index of the execution that each one times, or -1.

        The duration of a mix kernel is that of its sub-task, inside a slightly longer task.
        """
        rows = tasks.rows
        sub_type = self._sub_type[get_op_indexes(rows)]
        task, record_index = repeat_indexes(np.where(sub_type, 4, 2))
        mixed = sub_type[task] > 0
        is_end = np.where(mixed, record_index >= 2, record_index)
        inner = mixed & (record_index % 3 > 0)
        ticks = to_device_ticks(device, np.where(is_end, rows["end"][task], rows["start"][task]))
        ticks += (mixed & ~inner) * np.where(is_end, self._margin, -self._margin)
        order = np.argsort(ticks, kind="stable")
        task, is_end, inner, ticks = task[order], is_end[order], inner[order], ticks[order]
        sqe_type = self._sqe_type[get_op_indexes(rows)]
        records = build_records(
            layouts.STARS_TASK,
            len(task),
            head=np.where(inner, _SUB_TASK_START, _TASK_START) + is_end | sqe_type[task] << 10,
            stream=words[0][task],
            task=words[1][task],
            tick=ticks,
            sub_type=inner * sub_type[task],
            flags=inner * (_FFTS_PLUS_TYPE << 13),
        )
        return records, np.where(mixed[order] == inner, tasks.owner[task], -1)

    def _encode_counter_log(self, device: int, rows: Executions, words: NDArray[Any]) -> Records:
        """Return the counter records: for each kernel, one per secondary-core block, then one for the primary cores."""
        record_counts = self._counter_records[get_op_indexes(rows)]
        task, block = repeat_indexes(record_counts)
        is_primary = block == record_counts[task] - 1
        rows = rows.take(task)
        cube = self._cube[get_op_indexes(rows)] == is_primary
        counter_values = self._counters.compute_counters(rows, cube)
        blocks = np.where(is_primary, counter_values.blocks, 1)
        sub_type = self._sub_type[get_op_indexes(rows)]
        ffts_type = np.where(sub_type, _FFTS_PLUS_TYPE, np.where(cube, _CUBE_TYPE, _VECTOR_TYPE))
        return build_records(
            layouts.STARS_PMU,
            len(task),
            head=np.where(is_primary, _TASK_COUNTERS, _BLOCK_COUNTERS),
            stream=words[0][task],
            task=words[1][task],
            sub_type=sub_type,
            flags=ffts_type << 13 | ~is_primary * (block << 1 | ~cube),
            block=~is_primary * block,
            cycles=counter_values.cycles * blocks,
            counts=counter_values.counts * blocks[:, None],
            start=to_device_ticks(device, rows["start"]) + 1,
            end=to_device_ticks(device, rows["end"]) - 1,
        )


def _encode_flips(ticks: NDArray[np.int64], stream: Any, flip: Any, task: int) -> Records:
    layout = layouts.TRACK_FLIP
    fields = {"tick": ticks, "stream": stream, "flip": flip, "task": task}
    return build_records(layout, len(ticks), mode=1, tag=_FLIP_TAG, size=layout.size, **fields)
