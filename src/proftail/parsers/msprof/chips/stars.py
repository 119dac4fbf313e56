"""910B and 310B: the STARS task scheduler."""

import numpy as np

from proftail.common.arrays import mark_run_starts
from proftail.parsers.batch import Ints, Mask
from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.chips.base import WHOLE_TASK, Chip, PmuRecords, TaskCategory, TaskEvents, make_task_key
from proftail.parsers.msprof.framing import Records, select_records

_START, _END, _SUB_START, _SUB_END, _TASK_PMU, _BLOCK_PMU = 0, 1, 34, 35, 40, 41
_TASK_CATEGORIES = np.zeros(64, np.uint8)  # By the queue's task type.
_TASK_CATEGORIES[:3], _TASK_CATEGORIES[20] = TaskCategory.COMPUTE, TaskCategory.LEADS_COMMUNICATION
_PLACEHOLDER, _EVENT_RECORD = 3, 4
_FFTS_PLUS = 4
# Masks and indexes for a counter record viewed as 64-bit words. The last word is the end tick.
_FUNCTION_AND_IDS, _CONTEXT_AND_CORE = 0xFFFF_FFFF_0000_003F, 0x1_FFFF_0000
_COUNT_WORDS = slice(4, 14)


def _decode_task_ids(records: Records, has_expanded_ids: bool, may_swap: Mask | bool = True) -> Ints:
    """Return the task ids. The stream and task words may have their low bits swapped, as for every mix kernel."""
    first, second = records["stream"].copy(), records["task"].copy()
    if has_expanded_ids:
        is_swapped = (first >= 0x8000) & may_swap
        stream = np.where(is_swapped, second, first) & 0x7FFF
        task = np.where(is_swapped, second & 0x8000 | first & 0x7FFF, second)
    else:
        is_swapped = first & 0x3000 == 0x2000
        stream = np.where(is_swapped, second, first) & 0x7FF
        task = np.where(is_swapped, first & 0x0FFF | second & 0xF000, second)
        task = np.where(first & 0x1000, second & 0x1FFF | first & 0xE000, task)
    ids: Ints = stream.astype(np.int64) << 16 | task
    return ids


class StarsChip(Chip):
    log_stream = "stars_soc"
    log_layout = layouts.STARS_TASK
    pmu_stream = "ffts_profile"
    pmu_layout = layouts.STARS_PMU
    encodes_ids = True

    def decode_ai_cpu_ids(self, records: Records, has_expanded_ids: bool) -> Ints:
        return _decode_task_ids(records, has_expanded_ids)

    def decode_task_events(self, records: Records, has_expanded_ids: bool) -> TaskEvents:
        """Return the start and end events of tasks and sub-tasks among the STARS `records`."""
        function_code = records["head"] & 0x3E
        records = select_records(records, (function_code == _START) | (function_code == _SUB_START))
        head = records["head"].copy()
        queue_type, is_sub = head >> 10, head & 0x3E == _SUB_START
        may_swap = (queue_type != _PLACEHOLDER) & (queue_type != _EVENT_RECORD)
        context = np.where(is_sub, records["context"], np.int64(WHOLE_TASK))
        return TaskEvents.from_columns(
            len(records),
            key=make_task_key(_decode_task_ids(records, has_expanded_ids, may_swap), context),
            thread=records["thread"] * is_sub,
            tick=records["tick"],
            is_end=head & 1,
            category=_TASK_CATEGORIES.take(queue_type),
        )

    def decode_counter_records(self, records: Records, has_expanded_ids: bool) -> PmuRecords:
        """Return the PMU counters in `records` by task key. Block records are summed into a secondary record."""
        records = _sum_block_records(select_records(records, records["head"] & 0x3E == _TASK_PMU))
        is_block, flags = records["head"] & 0x3F == _BLOCK_PMU, records["flags"].copy()
        ffts_type, sub_type = flags >> 13, records["sub_type"] & 0xFF
        is_sub = (is_block | (ffts_type == _FFTS_PLUS)) & self.has_sub_tasks
        on_cube = (ffts_type == 0) | (ffts_type == 5) | is_sub & ((sub_type == 0) | (sub_type == 6))
        context = np.where(is_sub, records["context"], np.int64(WHOLE_TASK))
        counters = PmuRecords.from_columns(
            len(records),
            key=make_task_key(_decode_task_ids(records, has_expanded_ids), context),
            end=records["end"],
            core=np.where(is_block, flags & 1, ~on_cube) * self.has_separate_cores,
            part_count=~is_block,
            is_secondary=is_block,
            overflowed=(records["sub_type"] >> 10 & 1) * ~is_block,
            cycles=records["cycles"],
        )
        counters.counts[: self.counter_count] = records["counts"].T
        return counters


def _sum_block_records(records: Records) -> Records:
    """Sum adjacent block records of the same task and core type.

    A mix kernel writes one record per block, and these can dominate the stream, so this runs before decoding.
    """
    words = records.view(np.uint64).reshape(-1, records.itemsize // 8)
    is_block = records["head"] & 0x3F == _BLOCK_PMU
    is_group_start = mark_run_starts(words[:, 0] & _FUNCTION_AND_IDS, words[:, 2] & _CONTEXT_AND_CORE) | ~is_block
    if is_group_start.all():
        return records
    starts = np.flatnonzero(is_group_start)
    stops = np.append(starts[1:], len(words))
    merged_groups = np.flatnonzero(stops - starts > 1)
    # Every second range is one of these groups. `reduceat` extends the last range to the end of the array.
    bounds = np.column_stack([starts[merged_groups], stops[merged_groups]]).ravel()
    bounds = bounds[bounds < len(words)]
    summed = words.take(starts, axis=0)
    summed[merged_groups, _COUNT_WORDS] = np.add.reduceat(words[:, _COUNT_WORDS], bounds)[::2]
    summed[merged_groups, -1] = np.maximum.reduceat(words[:, -1], bounds)[::2]
    return summed.view(records.dtype).ravel()


CHIPS: dict[str, Chip] = {
    "5": StarsChip("910B", has_separate_cores=True, has_sub_tasks=True, rounds_down=True),
    "7": StarsChip("310B"),
    "8": StarsChip("310B-v1.1.2"),
    "11": StarsChip("310B-v1.1.3"),
}
